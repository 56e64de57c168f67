"""Video and audio through the client, OpenAI's chat route and `rollout generate`."""

import base64
import json

import openai
import pytest
from media_models import audio_file, clip, model_of, never_drawn, processor_of, reference, sound, video_file
from openai_routes.openai_serving import on_a_thread
from plain_http import Http
from transformers.video_utils import load_video

from rollout import RolloutClient
from rollout.cli import main

MODEL, TEXT, WAVE = model_of("gemma4"), "u:<|video|><|audio|>a:", sound(0.4)
MP4, WAV = video_file(clip(4, 64, 8)), audio_file(WAVE)
SAMPLING = {**never_drawn(MODEL), "logit_bias": dict.fromkeys(never_drawn(MODEL)["logit_bias"], -1e9)}


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    MODEL.save_pretrained(folder)
    processor_of("gemma4").save_pretrained(folder)
    (folder / "a.mp4").write_bytes(MP4)
    (folder / "a.wav").write_bytes(WAV)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with (
        on_a_thread(folder, flags={"engine_options": {}}, allowed_local_media_path=False) as served,
        RolloutClient(served.url) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def check(folder):
    """Compares a completion's logprobs with transformers', and returns the prompt's ids."""
    frames, metadata = load_video(str(folder / "a.mp4"), backend="pyav")

    def check(completion, logprobs):
        media = {"videos": [frames], "video_metadata": [metadata], "audio": [WAVE]}
        prompt, expected = reference(MODEL, processor_of("gemma4"), TEXT, completion, **media)
        assert completion
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        return prompt

    return check


def test_the_client_sends_files_and_arrays_and_they_go_on_with_their_batch(client, folder, make_engine, check):
    frames, _ = load_video(str(folder / "a.mp4"), backend="pyav")
    prompts = [TEXT, TEXT, chat({"type": "video", "video": MP4}, {"type": "audio"})]
    media = {"video_data": [folder / "a.mp4", (frames, {"fps": 4}), None], "audio_data": [WAV, WAVE, [(WAVE, 16000)]]}
    for begins in (client, make_engine(str(folder), context_length=256)):
        begins.abort_request("early", within=10)
        part = begins.rollout(prompts, max_new_tokens=2, rid="early", **media, **SAMPLING)
        assert len(part.aborted_rows) == 3
        batch = client.continue_rollout(part)
        assert batch.prompt_ids == [*map(check, batch.completion_ids, batch.logprobs)]

    one = {"video_data": MP4, "audio_data": WAVE}
    assert client.tokenize(TEXT, **one) == batch.prompt_ids[0]
    check([5, 6], client.logprobs(batch.prompt_ids[:1], [[5, 6]], video_data=[MP4], audio_data=[WAV])[0])
    for reply in client.generate([TEXT] * 2, {"max_new_tokens": 2, **SAMPLING}, return_logprob=True, **one):
        check(reply["output_ids"], [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])


def test_an_openai_chat_has_video_and_audio_parts(client, check):
    video = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{base64.b64encode(MP4).decode()}"}}
    audio = {"type": "input_audio", "input_audio": {"data": base64.b64encode(WAV).decode(), "format": "wav"}}
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as caller:
        extra = {**SAMPLING, "return_token_ids": True}
        [choice] = caller.chat.completions.create(
            model="tiny", messages=chat(video, audio), max_tokens=2, logprobs=True, extra_body=extra
        ).choices
    assert choice.prompt_token_ids == check(choice.token_ids, [token.logprob for token in choice.logprobs.content])
    assert Http(client.url).get("/model_info")["has_audio_understanding"] is True


def test_the_server_reads_no_file_of_its_own(client, folder):
    http, video, audio = Http(client.url), str(folder / "a.mp4"), str(folder / "a.wav")
    for path, body in [
        ("/generate", {"text": "<|video|>", "video_data": video}),
        ("/generate", {"text": "<|video|>", "video_data": {"video": [video] * 2}}),
        ("/tokenize", {"prompt": "<|audio|>", "audio_data": {"bytes": None, "path": audio}}),
        ("/v1/chat/completions", {"messages": chat({"type": "audio_url", "audio_url": {"url": f"file://{audio}"}})}),
    ]:
        assert "allowed_local_media_path" in http.refusal(path, body)


def test_the_generate_command_answers_again_when_a_file_has_changed(folder, tmp_path, check):
    (wav := tmp_path / "a.wav").write_bytes(audio_file(sound(0.4, seed=1)))
    parts = {"type": "video", "path": str(folder / "a.mp4")}, {"type": "audio", "path": str(folder / "a.wav")}
    lines = [{"messages": chat(*parts)}, {"prompt": ".", "video_data": str(folder / "a.mp4"), "audio_data": str(wav)}]
    (tmp_path / "in").write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def samples():
        files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
        flags = ["--chat", "--device", "cpu", "--max-new-tokens", "2", "--sampling-params", json.dumps(SAMPLING)]
        assert main(["generate", str(folder), *files, *flags]) == 0
        return [json.loads(line)["samples"][0] for line in (tmp_path / "out").read_text().splitlines()]

    first = samples()
    check(first[0]["completion_ids"], first[0]["logprobs"])
    wav.write_bytes(WAV)
    assert [new == old for new, old in zip(samples(), first, strict=True)] == [True, False]
