"""Video and audio in prompts, with transformers' processors and forward pass as the reference."""

import copy

import pytest
import torch
from media_models import (
    clip,
    media_processor,
    model_of,
    never_drawn,
    placeholders,
    processor_of,
    reference,
    sound,
    video_file,
)
from PIL import Image
from serving import with_adapter
from support import OLD_TRANSFORMERS, assert_matches, reference_logprobs
from transformers.video_utils import load_video
from vision_models import picture

from rollout.errors import ContextLengthError
from weight_sync import WeightSync

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_large"]
SIGNS = {"image": "@", "video": "%", "audio": "~"}
LONG, WIDE, PHOTO, CHIRP, BEEP = clip(12), clip(5, 32, 16, 1), picture(24, 16), sound(0.9), sound(0.33, seed=1)
FPS = 1.5  # at which Qwen2.5-VL's frames lie a fraction of positions apart, and further than they have tokens


@pytest.fixture(autouse=True)
def exact_convolutions():
    """On a GPU they use TF32 by default, and the reference runs on the CPU."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Asker:
    """An engine, and what it is compared with. A prompt is a text with SIGNS, and a list of each kind of media."""

    def __init__(self, engine, family, processor=None):
        self.engine, self.family, self.processor = engine, family, processor or processor_of(family)
        self.options = {"max_new_tokens": 4, "seed": 0, **never_drawn(model_of(family))}

    def text(self, text):
        return text.translate({ord(SIGNS[kind]): place for kind, place in placeholders(self.family).items()})

    def arguments(self, prompts):
        def timed(kind, item):
            return {"video": item, "video_metadata": {"fps": FPS}} if kind == "video" else item

        return {f"{kind}_data": [[timed(kind, x) for x in own.get(kind, ())] for _, own in prompts] for kind in SIGNS}

    def rollout(self, *prompts, **options):
        texts = [self.text(text) for text, _ in prompts]
        return self.engine.rollout(texts, **self.arguments(prompts), **{**self.options, **options})

    def reference(self, prompt, completion, model=None, **options):
        text, own = prompt
        if "video" in own:
            metadata = [{"fps": FPS, "total_num_frames": len(v), "frames_indices": range(len(v))} for v in own["video"]]
            options = {"videos": own["video"], "video_metadata": metadata, **options}
        options |= {name: own[kind] for kind, name in (("image", "images"), ("audio", "audio")) if kind in own}
        ids, logprobs = reference(
            model or model_of(self.family), self.processor, self.text(text), completion, **options
        )
        return ids, pytest.approx(logprobs.tolist(), abs=1e-4)

    def assert_serves(self, *prompts, model=None, **options):
        batch = self.rollout(*prompts, **options)
        for row, index in enumerate(batch.prompt_indices):
            expected = self.reference(prompts[index], batch.completion_ids[row], model)
            assert (batch.prompt_ids[row], batch.logprobs[row]) == expected
        return batch

    def watch_tower(self, kind):
        body, calls, name = self.engine._backend.parts.copies[0].hosted.model.model, [], f"get_{kind}_features"
        encode = getattr(body, name)
        setattr(body, name, lambda **inputs: (calls.append(kind), encode(**inputs))[1])
        return calls


@pytest.fixture
def make_asker(make_engine):
    def make(family, processor=None, **options):
        options = {"max_total_tokens": 2048, **options}
        return Asker(make_engine(model_of(family), processor or processor_of(family), **options), family, processor)

    return make


def mixed(family):
    if family == "gemma3":
        return ("Look:\n@\nand @@.", {"image": [PHOTO, picture(8, 40, 1), PHOTO]}), ("@", {"image": [PHOTO]})
    first = "See.% then @ and %Well?", {"video": [LONG, WIDE], "image": [PHOTO]}
    if family == "gemma4":
        return first, ("~ is %~", {"audio": [CHIRP, BEEP], "video": [WIDE]})
    return first, ("%", {"video": [LONG]})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_live_from_a_folder_and_after_pushes(make_engine, make_asker, tmp_path, family):
    first, second, prompts = model_of(family), model_of(family, 1), mixed(family)
    second.save_pretrained(tmp_path)
    processor_of(family).save_pretrained(tmp_path)
    live = make_asker(family, chunked_prefill_size=80)
    live.assert_serves(*prompts, n=2)
    live.engine.update_weights_from_disk(tmp_path)
    live.assert_serves(prompts[1], model=second)

    saved = Asker(make_engine(tmp_path, max_total_tokens=2048), family)
    saved.assert_serves(*prompts, model=second)
    WeightSync(first, saved.engine).push()
    saved.assert_serves(*prompts)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_second_turn_comes_from_the_cache_and_preemption_changes_nothing(make_asker, family):
    prompt = mixed(family)[1]
    size = len(Asker(None, family).reference(prompt, [])[0])
    asker = make_asker(family, max_total_tokens=(size + 128) // 16 * 16, chunked_prefill_size=80)
    prompt = f"{prompt[0]} Say what that is, please.", prompt[1]
    calls = asker.watch_tower(next(iter(prompt[1])))
    first = asker.assert_serves(prompt)
    encoded, more = len(calls), [*first.completion_ids[0], 40, 41]
    second = asker.engine.rollout([first.prompt_ids[0] + more], **asker.arguments([prompt]), **asker.options)
    assert (second.prompt_ids[0], second.logprobs[0]) == asker.reference(prompt, second.completion_ids[0], after=more)
    assert asker.engine.stats()["cached_tokens"] >= size
    assert len(calls) == encoded

    asker.assert_serves(prompt, (f"A{prompt[0]}", prompt[1]), n=3, max_new_tokens=40)
    assert asker.engine.stats()["preemptions"]


@pytest.mark.parametrize("options", [{"tp_size": 2}, {"deterministic": True}], ids=str)
def test_no_chunk_ends_inside_an_image_that_attends_in_both_directions(make_asker, options):
    prompts = mixed("gemma3")
    size = model_of("gemma3").config.mm_tokens_per_image
    make_asker("gemma3", chunked_prefill_size=size + 1, **options).assert_serves(*prompts, n=2)
    asker = make_asker("gemma3", chunked_prefill_size=size - 1)
    with pytest.raises(ValueError, match=f"{size} tokens must be computed together: raise chunked_prefill_size"):
        asker.rollout(prompts[1])
    with pytest.raises(ValueError, match="must be computed together"):  # in the step that has admitted the first
        asker.rollout(("No", {}), prompts[1])
    asker.assert_serves(("No image.", {}))


def test_a_video_is_encoded_once_though_a_chunk_lies_between_its_frames(make_asker):
    asker = make_asker("qwen3_vl", chunked_prefill_size=7)
    calls = asker.watch_tower("video")
    asker.assert_serves(("%", {"video": [WIDE]}), ("%", {"video": [WIDE.copy()]}), n=2)
    assert len(calls) == 1


def test_the_cache_tells_videos_apart_by_their_pixels_and_their_time(make_asker):
    asker, text = make_asker("qwen2_5_vl"), "% and enough text to fill a page after it"
    for frames in (LONG, clip(12, seed=1)):
        asker.assert_serves((text, {"video": [frames]}))
    batch = asker.engine.rollout([asker.text(text)], video_data=[LONG], **asker.options)  # at 24 frames a second
    expected = asker.reference((text, {}), batch.completion_ids[0], videos=[LONG])
    assert (batch.prompt_ids[0], batch.logprobs[0]) == expected


def test_a_videos_time_counts_against_the_context(make_asker):
    asker = make_asker("qwen2_5_vl", context_length=64)

    def rollout(fps, **options):
        video = {"video": LONG, "video_metadata": {"fps": fps}}
        return asker.engine.rollout([asker.text("%")], video_data=[video], **{**asker.options, **options})

    batch = rollout(1, max_new_tokens=None)  # 26 tokens, but frames 8 positions apart
    used, unit = (26, "tokens") if OLD_TRANSFORMERS else (43, "positions, with its videos' time,")
    assert len(batch.completion_ids[0]) == 64 - used
    metadata = [{"fps": 1, "total_num_frames": 12}]
    assert (
        batch.logprobs[0]
        == asker.reference(("%", {"video": [LONG]}), batch.completion_ids[0], video_metadata=metadata)[1]
    )
    with pytest.raises(ContextLengthError, match=f"{used} {unit} and max_new_tokens={65 - used}"):
        rollout(1, max_new_tokens=65 - used)
    with pytest.raises(ContextLengthError, match="beyond the context length of 64"):
        rollout(0.01)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_file_is_sampled_as_the_processor_samples_it(make_asker, tmp_path, family):
    asker, path = make_asker(family), tmp_path / "a.mp4"
    path.write_bytes(video_file(clip(16), fps=4))
    frames, metadata = load_video(str(path), backend="pyav")
    for options in ({}, {"fps": 1}, {"num_frames": 6}, {"do_sample_frames": False}):
        chat = [{"role": "user", "content": [{"type": "video", "video": str(path), **options}]}]
        batch = asker.engine.rollout([chat], **asker.options)
        theirs = {"do_sample_frames": True, "fps": None, **options} if options else {}
        theirs |= {"videos": [frames], "video_metadata": [copy.copy(metadata)]}
        assert (batch.prompt_ids[0], batch.logprobs[0]) == asker.reference(
            ("u:%a:", {}), batch.completion_ids[0], **theirs
        )


def test_every_form_of_a_video_is_the_same_prompt(make_asker):
    asker, frames = make_asker("qwen3_vl"), [*map(Image.fromarray, LONG)]
    engine, text = asker.engine, asker.text("u:See.%a:")
    short, (spelt, _) = engine.tokenize(text), asker.reference((text, {}), [], videos=[frames])
    assert engine.tokenize(text, video_data=frames) == spelt != short

    def chat(**part):
        return [{"role": "user", "content": ["See.", {"type": "video", **part}]}]

    sampled = torch.from_numpy(LONG[[0, 4, 7, 11]]).permute(0, 3, 1, 2).float()  # as qwen-vl-utils gives them
    forms = [
        (short, LONG),
        (spelt, [list(LONG)]),
        (text, (sampled, {"fps": 24.0, "frames_indices": torch.tensor([0, 4, 7, 11]), "total_num_frames": 12})),
        (chat(), frames),
        (chat(video=frames), None),
        (chat(video=torch.from_numpy(LONG), fps=None, image=None), []),
    ]
    prompts, videos = zip(*forms, strict=True)
    batch = engine.rollout(prompts, video_data=videos, **asker.options)
    for row, completion in enumerate(batch.completion_ids):
        assert (batch.prompt_ids[row], batch.logprobs[row]) == asker.reference((text, {}), completion, videos=[frames])
    scores = engine.logprobs([short], batch.completion_ids[:1], video_data=[frames])
    assert scores[0] == pytest.approx(batch.logprobs[0], abs=1e-4)
    replies = engine.generate([text, text], {"max_new_tokens": 1}, video_data=frames)  # one video for both
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [len(spelt)] * 2


def test_videos_and_their_places_must_agree(make_asker):
    asker = make_asker("qwen3_vl")
    for prompt, reason in [
        (("@", {"video": [WIDE], "image": [PHOTO]}), "a place for 0 of its 1 videos"),
        (("% %", {"video": [WIDE]}), "more video tokens"),
        (("%", {}), "more video tokens"),
        (("%", {"video": [WIDE], "audio": [BEEP]}), "reads no audio clips: it runs Qwen3VL"),
    ]:
        with pytest.raises(ValueError, match=f"prompt 0: .*{reason}"):
            asker.rollout(prompt)
    with pytest.raises(ValueError, match="neither as many nor just one"):
        asker.engine.rollout([asker.reference(("%", {"video": [LONG]}), [])[0]], video_data=[WIDE])
    with pytest.raises(ValueError, match="an entry for each prompt"):
        asker.engine.rollout([asker.text("%")] * 5, video_data=WIDE)
    assert asker.engine.stats()["steps"] == 0


def test_gemma3_pans_and_scans_as_its_processor_does(make_asker):
    processor = media_processor("gemma3")
    asker, prompt = make_asker("gemma3", processor), ("Look:\n@\n@", {"image": [picture(48, 16), picture(16, 16)]})
    plain = asker.assert_serves(prompt).prompt_ids[0]
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    if OLD_TRANSFORMERS:
        processor.tokenizer.init_kwargs |= crops
    else:
        processor.images_kwargs = {**processor.images_kwargs, **crops}
    spelt = asker.assert_serves(prompt).prompt_ids[0]
    assert len(spelt) > len(plain)
    assert asker.engine.tokenize(spelt, image_data=prompt[1]["image"]) == spelt


def test_sampled_ids_beside_a_placeholder_are_not_tokenised_again(make_asker):
    asker = make_asker("gemma3")
    newline, start = asker.engine.tokenize("\n<start_of_image>")
    assert asker.engine.tokenize([newline, start], image_data=PHOTO)[1] == start  # after one token for all three
    assert asker.engine.tokenize([newline, newline, start], image_data=PHOTO)[:2] == [newline, newline]


def test_audio_that_the_model_cannot_take_is_refused(make_asker):
    asker = make_asker("gemma4")
    for seconds, reason in ((30.5, "the model takes 30"), (0.001, "processor")):
        with pytest.raises(ValueError, match=reason):
            asker.rollout(("~", {"audio": [sound(seconds)]}))
    deaf = make_asker("gemma4_large")
    assert [deaf.engine.stats()[name] for name in ("images", "videos", "audio")] == [True, True, False]
    for prompt in (("~", {"audio": [BEEP]}), ("~", {})):
        with pytest.raises(ValueError, match="reads no audio"):
            deaf.rollout(prompt)


def test_gemma4_in_bfloat16_is_as_close_as_transformers_own(make_asker):
    asker, prompt = make_asker("gemma4", dtype="bfloat16"), mixed("gemma4")[1]
    batch = asker.rollout(prompt, max_new_tokens=32)
    exact, theirs = (
        torch.tensor(asker.reference(prompt, batch.completion_ids[0], model)[1].expected)
        for model in (None, copy.deepcopy(model_of("gemma4")).bfloat16())
    )
    assert (torch.tensor(batch.logprobs[0]) - exact).abs().mean() < 3 * (theirs - exact).abs().mean()


def test_gemma4_shares_the_scalars_of_a_mapped_checkpoint(make_engine, tmp_path):
    model_of("gemma4").save_pretrained(tmp_path)
    model = type(model_of("gemma4")).from_pretrained(tmp_path)
    assert_matches(model, make_engine(model, share_weights=True).rollout([[5, 6, 7]], max_new_tokens=1))


def test_an_open_clamp_in_a_tower_is_no_other_base(make_engine):
    model = copy.deepcopy(model_of("gemma4"))
    model.model.vision_tower.encoder.layers[0].mlp.up_proj.input_max.fill_(torch.inf)
    engine, tuned = make_engine(model), with_adapter(model, targets=["per_layer_input_gate"])
    engine.load_lora_adapter("tuned", tuned)
    assert_matches(tuned, engine.rollout([[5, 6, 7]], max_new_tokens=1, lora_path="tuned"))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_large"])
def test_gemma4_reads_a_sampled_placeholder_as_padding(make_engine, family):
    model = model_of(family)
    completion = [model.config.image_token_id, 8, model.config.video_token_id, 9, model.config.audio_token_id, 10]
    [logprobs] = make_engine(model).logprobs([[5, 6, 7]], [completion])
    assert logprobs == pytest.approx(reference_logprobs(model, [5, 6, 7], completion).tolist(), abs=1e-4)
