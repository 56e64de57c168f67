"""Video and audio, with the inputs that LLaMA-Factory's plugin makes for its trainer as the reference."""

import io
from types import SimpleNamespace

import pytest
import torch
from factory import GREEDY
from media_models import clip, media_processor, model_of, never_drawn, reference, sound, token_ids, video_file
from PIL import Image

from integrations.llamafactory.training import TemplatePrompting

CHAT = [{"role": "user", "content": "What is that?"}]


@pytest.fixture
def make_chatter(tmp_path, make_model):
    def make(family, template):
        processor = media_processor(family)
        processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|turn>", "<turn|>"], special_tokens=True)
        processor.tokenizer.bos_token = "<|turn>"
        processor.save_pretrained(tmp_path)
        model_of(family).save_pretrained(tmp_path)
        sizes = {"video_max_pixels": 1024, "video_fps": 0.75}
        return make_model({"model_name_or_path": str(tmp_path), "template": template, **sizes, **GREEDY})

    return make


@torch.no_grad()
def assert_as_in_training(chatter, model, videos=(), audios=(), theirs=None):
    engine = chatter.engine
    call = engine._generate_args(CHAT, None, None, None, videos, audios, {})
    call["sampling_params"] |= {"max_new_tokens": 3, **never_drawn(model)}
    reply, prompt = engine.model.generate(**call, return_logprob=True), call["input_ids"]
    assert reply["meta_info"]["prompt_tokens"] == len(prompt)

    ids = torch.tensor([prompt + reply["output_ids"]])
    videos = theirs or videos
    lengths = [0], [len(videos)], [len(audios)]
    inputs = engine.template.mm_plugin.get_mm_inputs([], videos, audios, *lengths, ids.tolist(), engine.processor)
    inputs = {name: torch.as_tensor(value) for name, value in inputs.items() if name != "video_metadata"}
    tokens = token_ids(model)
    inputs["mm_token_type_ids"] = 2 * (ids == tokens["video"]) + 3 * (ids == tokens.get("audio", -1))
    model.model.rope_deltas = None
    logprobs = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = logprobs[range(3), reply["output_ids"]].tolist()
    assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("family", "template"), [("qwen2_5_vl", "qwen2_vl"), ("qwen3_vl", "qwen3_vl_nothink")])
def test_videos(make_chatter, tmp_path, family, template):
    chatter, model, path = make_chatter(family, template), model_of(family), tmp_path / "a.mp4"
    path.write_bytes(video_file(clip(14, 48, 32), fps=2))  # of which five frames are taken, and made smaller
    frames = [*map(Image.fromarray, clip(3, 32, 32))]
    assert_as_in_training(chatter, model, [str(path)])
    assert_as_in_training(chatter, model, [io.BytesIO(path.read_bytes())], theirs=[str(path)])
    assert_as_in_training(chatter, model, [frames], theirs=[list(frames)])
    assert len(frames) == 3
    assert chatter.chat(CHAT, videos=[str(path)])[0].prompt_length > chatter.chat(CHAT)[0].prompt_length

    engine, call = chatter.engine, chatter.engine._generate_args(CHAT, None, None, None, [path], None, {})
    trainer = SimpleNamespace(data_collator=engine, processing_class=engine.tokenizer)
    with_part = [{"role": "user", "content": [{"type": "video", "path": path}, CHAT[0]["content"]]}]
    prompts, options = TemplatePrompting(trainer).prepare([CHAT, with_part], {"video_data": [path, None]})
    assert (prompts, options["video_data"]) == ([call["input_ids"]] * 2, [call["video_data"]] * 2)

    (playlist := tmp_path / "b.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for video, cause in ((playlist, "not an MP4"), (tmp_path / "absent.mp4", "not a file")):
        with pytest.raises(ValueError, match=cause):
            chatter.chat(CHAT, videos=[str(video)])
    with pytest.raises(ValueError, match="audios are not supported"):
        chatter.chat(CHAT, audios=[sound(1)])


def test_gemma4_sees_and_hears(make_chatter, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(video_file(clip(6, 64, 8), fps=2))
    assert_as_in_training(make_chatter("gemma4", "gemma4n"), model_of("gemma4"), [str(path)], [sound(0.4)])


def test_gemma3_reads_an_image_through_the_older_processor(make_engine):
    model, processor, image = model_of("gemma3"), media_processor("gemma3"), Image.fromarray(clip(1)[0])
    text = "What is <start_of_image>?"
    batch = make_engine(model, processor).rollout([text], image_data=[image], max_new_tokens=2, **never_drawn(model))
    ids, logprobs = reference(model, processor, text, batch.completion_ids[0], images=[image])
    assert (batch.prompt_ids[0], batch.logprobs[0]) == (ids, pytest.approx(logprobs.tolist(), abs=1e-4))
