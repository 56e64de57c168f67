"""Images in prompts, with transformers' processors and forward pass as the reference."""

import asyncio
import base64
import copy
import io
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers
from core.harness import PATIENCE, A, Gate, queued, results, settled_stats, wait_until
from PIL import Image, ImageDraw
from vision_models import FAMILIES, never_drawn, picture, placeholder, reference, tiny_processor, tiny_vision_model

from rollout.api import attachments
from rollout.errors import OutOfMemoryError, SampleError
from weight_sync import WeightSync

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDE, TALL, TWIN = picture(40, 24), picture(32, 56, 1), picture(32, 56, 2)
KINDS = ["qwen3_vl", "idefics3"]  # positions on three axes with features for several layers, and neither
WORDS = " ".join(f"w{index}" for index in range(20, 60))

model_of, processor_of = cache(tiny_vision_model), cache(tiny_processor)  # a test that changes one builds its own


@pytest.fixture(autouse=True)
def exact_convolutions():
    """On a GPU they use TF32 by default, and the reference runs on the CPU."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    yield
    torch.backends.cudnn.allow_tf32 = before


class Seer:
    """An engine, and what it is compared with. In a text, @ stands for an image."""

    def __init__(self, engine, family, processor=None):
        self.engine, self.family, self.processor = engine, family, processor or processor_of(family)

    def text(self, text):
        return text.replace("@", placeholder(self.family))

    def rollout(self, *prompts, **options):
        """Each prompt is a text and its images."""
        texts, images = [self.text(text) for text, *_ in prompts], [images for _, *images in prompts]
        options = {"max_new_tokens": 4, "seed": 0, **never_drawn(model_of(self.family)), **options}
        return self.engine.rollout(texts, image_data=images, **options)

    def reference(self, prompt, completion, model=None):
        text, *images = prompt
        ids, logprobs = reference(model or model_of(self.family), self.processor, self.text(text), images, completion)
        return ids, pytest.approx(logprobs.tolist(), abs=1e-4)

    def assert_matches(self, batch, prompts, model=None):
        n = len(batch.logprobs) // len(prompts)
        for row, completion in enumerate(batch.completion_ids):
            assert (batch.prompt_ids[row], batch.logprobs[row]) == self.reference(prompts[row // n], completion, model)

    def assert_serves(self, *prompts, model=None, **options):
        self.assert_matches(self.rollout(*prompts, **options), prompts, model)

    def watch_tower(self, failures=()):
        """A list with an entry for each image that is encoded from now on. The calls with these numbers fail."""
        body, calls = self.engine._backend.parts.copies[0].hosted.model.model, []
        encode = body.get_image_features

        def watched(**inputs):
            calls.append(len(calls))
            if calls[-1] in failures:
                raise torch.OutOfMemoryError("no room in the tower")
            return encode(**inputs)

        body.get_image_features = watched
        return calls


@pytest.fixture
def make_seer(make_engine):
    def make(family, model=None, **options):
        return Seer(make_engine(model or model_of(family), processor_of(family), **options), family)

    return make


@pytest.fixture
def seer(make_seer):
    return make_seer("qwen3_vl")


# Parity

MIXED = ("w5 w6 @ w7 w9 @ w8", WIDE, TALL), ("w3 w4",), ("@@", TALL, TALL)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_from_a_live_model_from_disk_and_after_pushes(make_engine, make_seer, tmp_path, family):
    first, second = model_of(family), model_of(family, 1)
    second.save_pretrained(tmp_path)
    in_folder = not family.startswith("qwen3_5")  # from whose folders transformers reads any tokenizer as Qwen's BPE
    if in_folder:
        processor_of(family).save_pretrained(tmp_path)

    live = make_seer(family, chunked_prefill_size=24)
    live.assert_serves(*MIXED, n=2)
    live.engine.update_weights_from_disk(tmp_path)
    live.assert_serves(*MIXED, model=second)

    # SmolVLM's own processor needs more libraries, so its folder is to name the one it was saved by.
    loader = type(processor_of(family)) if family == "smolvlm" else transformers.AutoProcessor
    saved = (
        Seer(make_engine(tmp_path), family, loader.from_pretrained(tmp_path))
        if in_folder
        else make_seer(family, tmp_path)
    )
    saved.assert_serves(*MIXED, model=second)
    WeightSync(first, saved.engine).push()
    saved.assert_serves(*MIXED)


def older(name):
    return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


@pytest.mark.parametrize("rename", [older, str])
def test_qwens_weights_and_adapters_go_by_their_older_names_too(make_engine, tmp_path, rename):
    family = "qwen2_5_vl"
    first, second = (
        {rename(name): tensor for name, tensor in model_of(family, seed).state_dict().items()} for seed in (1, 0)
    )
    model_of(family).config.save_pretrained(tmp_path)
    safetensors.torch.save_file(first, tmp_path / "model.safetensors")
    seer = Seer(make_engine(tmp_path, processor_of(family)), family)
    seer.assert_serves(MIXED[0], model=model_of(family, 1))
    seer.engine.update_weights_from_tensor(second)
    seer.assert_serves(MIXED[0])

    model = adapted(model_of(family))
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    settings = model.peft_config["default"].to_dict()
    seer.engine.load_lora_adapter_from_tensors("x", {rename(key): value for key, value in tensors.items()}, settings)
    seer.assert_serves(MIXED[0], model=model.get_base_model(), lora_path="x")
    with pytest.raises(ValueError, match="twice"):
        seer.engine.load_lora_adapter_from_tensors("x", tensors | {older(k): v for k, v in tensors.items()}, settings)


@pytest.mark.parametrize("family", KINDS)
def test_a_push_of_the_tower_alone_leaves_nothing_stale(make_seer, family):
    seer, model, prompt = make_seer(family), copy.deepcopy(model_of(family)), (f"@ {WORDS}", TALL)
    seer.assert_serves(prompt)
    tower = {name: tensor for name, tensor in model_of(family, 1).state_dict().items() if ".vis" in name}
    model.load_state_dict(tower, strict=False)
    seer.engine.update_weights_from_tensor(tower)
    seer.assert_serves(prompt, model=model)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", *KINDS])
def test_bfloat16_is_as_close_as_transformers_own(make_seer, family):
    seer = make_seer(family, dtype="bfloat16")
    batch, (text, *images) = seer.rollout(MIXED[0], max_new_tokens=16), MIXED[0]
    exact, theirs = (
        reference(model, seer.processor, seer.text(text), images, batch.completion_ids[0])[1]
        for model in (model_of(family), copy.deepcopy(model_of(family)).bfloat16())
    )
    assert (torch.tensor(batch.logprobs[0]) - exact).abs().mean() < 3 * (theirs - exact).abs().mean()


# Ways to ask


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize("family", KINDS)
def test_every_form_of_a_prompt_is_the_same_prompt(make_seer, tmp_path, family):
    seer, prompt = make_seer(family), ("w1 @w5 @w2", WIDE, TALL)
    engine, text, options = seer.engine, seer.text(prompt[0]), never_drawn(model_of(family))
    short, (spelt, _) = engine.tokenize(text), seer.reference(prompt, [])
    assert engine.tokenize(text, image_data=[WIDE, TALL]) == spelt != short
    TALL.save(path := tmp_path / "tall.png")

    def chat(first, second):
        return [{"role": "user", "content": [first, {"type": "text", "text": "w5"}, second]}]

    forms = [
        (short, [WIDE, TALL]),
        (spelt, (data_url(WIDE), path)),
        (chat({"type": "image"}, {"type": "image"}), [WIDE, path.read_bytes()]),
        (chat({"type": "image", "image": WIDE}, {"type": "image"}), TALL),
        (chat({"type": "image_url", "image_url": {"url": data_url(WIDE)}}, {"type": "image", "path": path}), None),
    ]
    prompts, images = zip(*forms, strict=True)
    batch = asyncio.run(engine.async_rollout(prompts, image_data=images, max_new_tokens=3, **options))
    seer.assert_matches(batch, [prompt])

    reply = engine.generate(text, {"max_new_tokens": 3, **options}, image_data=[WIDE, TALL], return_logprob=True)
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == seer.reference(prompt, reply["output_ids"])[1]

    completion = list(range(10, 40))
    scores = engine.logprobs([short, spelt], [completion] * 2, image_data=[[WIDE, TALL]] * 2)
    assert scores == [seer.reference(prompt, completion)[1]] * 2


def test_a_string_content_reaches_a_template_that_reads_only_parts(seer):
    assert seer.engine.tokenize([{"role": "user", "content": "w7 w8"}]) == [1, 7, 8, 2]


# Scheduling


@pytest.mark.parametrize("family", KINDS)
def test_an_image_is_encoded_once_across_chunks_groups_and_repeats(make_seer, family):
    seer = make_seer(family, chunked_prefill_size=7)
    calls, prompt = seer.watch_tower(), ("w3 @ w4 @ w5", TALL, WIDE)
    seer.assert_serves(prompt, (prompt[0], TALL.copy(), WIDE.copy()), n=3)
    assert len(calls) == 2


@pytest.mark.parametrize("family", KINDS)
def test_the_prefix_cache_tells_images_apart_and_spares_the_tower(make_seer, family):
    seer, text = make_seer(family), f"{WORDS} @ {WORDS}"
    calls = seer.watch_tower()
    seer.assert_serves((text, TALL))
    seer.assert_serves((text, TWIN))
    assert (len(calls), seer.engine.stats()["cached_tokens"]) == (2, 32)
    seer.assert_serves((f"{text} w9", TWIN.copy()), (text, TALL))
    assert len(calls) == 2

    seer.assert_serves(("@", TALL), ("@", TWIN))  # whose last full page ends inside the image
    seer.assert_serves(("@", TWIN), ("@", TALL))
    seer.assert_serves(("@", picture(8, 8)), ("@", picture(8, 8, 1)))


def test_the_prefix_cache_sees_a_change_of_the_trainers_processor(make_engine):
    family, processor, prompt = "qwen2_vl", tiny_processor("qwen2_vl"), ("@", picture(64, 64))
    seer = Seer(make_engine(model_of(family), processor), family, processor)
    seer.assert_serves(prompt)
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=64, longest_edge=2304)
    seer.assert_serves(prompt)


@pytest.mark.parametrize("family", KINDS)
def test_text_after_images_under_preemption(make_seer, family):
    seer = make_seer(family, max_total_tokens=160, chunked_prefill_size=24, disable_radix_cache=family == "idefics3")
    seer.assert_serves(("@ w4", TALL), ("w5 @", WIDE), ("w6",), n=2, max_new_tokens=48)
    assert seer.engine.stats()["preemptions"]


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_text_after_images_across_a_pause_and_a_release(seer, mode):
    engine = seer.engine
    engine.pause_generation("in_place")
    calls, gate = [queued(engine, seer.rollout, prompt, max_new_tokens=12) for prompt in MIXED], Gate(engine)
    engine.continue_generation()
    wait_until(lambda: gate.reached)
    engine.pause_generation(mode)
    assert not any(call.done() for call in calls)
    if mode == "retract":
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
    engine.continue_generation()
    for prompt, batch in zip(MIXED, results(calls), strict=True):
        seer.assert_matches(batch, [prompt])


def test_a_push_in_the_middle_of_an_image_encodes_it_again(make_seer):
    seer, new, prompt = make_seer("qwen3_vl", chunked_prefill_size=8), model_of("qwen3_vl", 1), ("@ w4", TALL)
    loop, launch, launched = seer.engine._backend.loop, seer.engine._backend.loop.replicas[0].runner.launch, []

    def held_launch(plan, catch_up):
        launched.append(plan)
        wait_until(lambda: len(launched) > 1 or loop._exclusive_waiters)
        return launch(plan, catch_up)

    loop.replicas[0].runner.launch = held_launch
    call = queued(seer.engine, seer.rollout, prompt)
    wait_until(lambda: launched)
    WeightSync(new, seer.engine).push(in_flight="in_place")
    seer.assert_matches(call.result(PATIENCE), [prompt], new)


def all_at_once(seer, *prompts):
    seer.engine.pause_generation("in_place")
    calls = [queued(seer.engine, seer.rollout, prompt, n=2) for prompt in prompts]
    seer.engine.continue_generation()
    return calls


@pytest.mark.parametrize("chunk", [256, 16])
def test_a_failing_tower_fails_only_its_request_and_leaves_no_bad_pages(make_seer, chunk):
    seer, prompts = make_seer("qwen3_vl", chunked_prefill_size=chunk), [("@ w4", WIDE), (f"@ {WORDS}", TALL), ("w5",)]
    seer.watch_tower(failures={1})
    calls = all_at_once(seer, *prompts)
    with pytest.raises(SampleError, match="cannot be encoded: no room in the tower"):
        calls[1].result(PATIENCE)
    for index in (0, 2):
        seer.assert_matches(calls[index].result(PATIENCE), [prompts[index]])
    assert settled_stats(seer.engine)["pages"]["held"] == 0
    for _ in range(2):
        seer.assert_serves(*prompts)


def test_every_prompt_that_needed_a_failed_image_is_told_why(seer):
    seer.watch_tower(failures={0})
    for call in all_at_once(seer, ("w4 @", TALL), ("w5 @", TALL)):
        with pytest.raises(SampleError, match="no room in the tower"):
            call.result(PATIENCE)


# Memory, shared weights and adapters


@pytest.mark.parametrize("family", KINDS)
def test_the_tower_is_released_and_discarded_with_the_weights(make_seer, family):
    seer, new = make_seer(family), model_of(family, 1)
    assert seer.engine.release_memory_occupation() >= sum(each.nbytes for each in new.parameters())
    seer.engine.resume_memory_occupation()
    seer.assert_serves(MIXED[0])
    seer.engine.release_memory_occupation(keep_weights=False)
    WeightSync(new, seer.engine).push()
    seer.engine.resume_memory_occupation()
    seer.assert_serves(MIXED[0], model=new)


@pytest.mark.parametrize("family", KINDS)
def test_the_tower_is_shared_too(make_seer, request, family):
    model = copy.deepcopy(model_of(family)).to(request.config.getoption("--device"))
    seer = make_seer(family, model, share_weights=True)
    assert seer.engine.stats()["bytes"]["weights"] == 0
    seer.assert_serves(MIXED[0])
    model.load_state_dict(model_of(family, 1).state_dict())
    seer.assert_serves(MIXED[0], model=model_of(family, 1))


def adapted(base, targets=r".*(language|text)_model.*_proj"):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = peft.LoraConfig(r=20, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(base), config).eval()


@pytest.mark.parametrize("family", KINDS)
def test_adapters_with_images(make_seer, tmp_path, family):
    seer, model, prompt = make_seer(family), adapted(model_of(family)), MIXED[0]
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    seer.engine.load_lora_adapter("x", tmp_path)
    batch = seer.rollout(prompt, prompt, lora_path=["x", None])
    for row, expected in enumerate((model.get_base_model(), None)):
        assert batch.logprobs[row] == seer.reference(prompt, batch.completion_ids[row], expected)[1]

    model = adapted(model_of(family, 1))
    WeightSync(model, seer.engine, adapter="x").push()
    seer.assert_serves(prompt, model=model.get_base_model(), lora_path="x")

    everywhere = adapted(model_of(family, 1), "all-linear")
    with pytest.raises(ValueError, match=r"changes model\.vis.*merges"):
        seer.engine.load_lora_adapter("x", everywhere)
    WeightSync(everywhere, seer.engine).push()
    seer.assert_serves(prompt, model=everywhere.get_base_model())


# Refusals


@pytest.mark.parametrize("family", KINDS)
def test_images_and_their_places_must_agree(make_seer, family):
    seer = make_seer(family, context_length=128, max_image_pixels=5000)
    for prompt, reason in [
        (("w4", TALL), "a place for 0 of its 1 images"),
        (("@", TALL, WIDE), "a place for 1 of its 2 images"),
        (("@ @", TALL), "more image tokens"),
        (("@",), "more image tokens"),
        (("@" * 8, *[TALL] * 8), "more tokens than the context length"),
        (("@", b"not an image"), "not a PNG"),
        (("@", None), "an image must be"),
        (("@", picture(100, 100)), "max_image_pixels"),
    ]:
        with pytest.raises(ValueError, match=f"prompt 1: .*{reason}"):
            seer.rollout(("@", WIDE), prompt)
    for spelt_for, given in ((TALL, picture(64, 16)), (picture(64, 16), TALL)):
        with pytest.raises(ValueError, match="tokens"):
            seer.engine.rollout([seer.reference(("@", spelt_for), [])[0]], image_data=[given])
    with pytest.raises(ValueError, match="image_data has 2 entries where 1"):
        seer.engine.rollout([seer.text("@ @")], image_data=[TALL, WIDE])
    assert seer.engine.stats()["steps"] == 0


def test_nothing_in_a_message_is_dropped_silently(seer):
    for message, image_data, reason in [
        ({"content": [{"type": "image"}]}, None, "1 image parts without their image, and image_data 0"),
        (
            {"content": [{"type": "image", "image": TALL}]},
            [WIDE],
            "0 image parts without their image, and image_data 1",
        ),
        ({"content": [{"type": "input_audio", "input_audio": "a"}]}, None, "reads no audio"),
        ({"content": "<|video_pad|>"}, None, "more video tokens"),
        ({"content": {"type": "image", "image": TALL}}, None, "list of parts"),
        ({"content": {"type": "text", "text": "w4"}}, None, "list of parts"),
        ({"content": "w4", "images": [TALL]}, None, "'images'"),
    ]:
        with pytest.raises(ValueError, match=reason):
            seer.engine.rollout([[{"role": "user", **message}]], image_data=image_data, max_new_tokens=1)
    with pytest.raises(ValueError, match="processor refuses a 900 x 2 image"):
        seer.rollout(("@", picture(900, 2)))


def test_an_engine_that_cannot_read_images_says_why(make_engine):
    processor, model = processor_of("idefics3"), model_of("idefics3")
    chat = [{"role": "user", "content": [{"type": "image", "image": TALL}]}]
    for engine in (
        make_engine(A, processor.tokenizer),
        make_engine(model_of("qwen2_vl"), processor, model_impl="transformers"),
    ):
        for prompt, image_data in (("<image>", [TALL]), (chat, None)):
            with pytest.raises(ValueError, match="reads no images"):
                engine.rollout([prompt], image_data=image_data)

    seer = Seer(make_engine(model, processor.tokenizer), "idefics3")
    with pytest.raises(ValueError, match="pass the processor as tokenizer="):
        seer.rollout(("@", TALL))
    seer.assert_serves(("w4 w5",))


@pytest.mark.hub
def test_smolvlm_describes_a_picture_as_transformers_does(make_engine):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    engine = make_engine(SMOLVLM, dtype="float32", max_total_tokens=2048)

    def chat(content):
        return [{"role": "user", "content": content}]

    def inputs_of(parts):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(chat(parts), **options)

    seen, asked = (
        [{"type": "image", "image": image}, {"type": "text", "text": "What shape is it?"}],
        "France's capital?",
    )
    assert engine.tokenize(chat(seen)) == inputs_of(seen)["input_ids"][0].tolist()
    for each in (
        processor,
        engine._backend.intake._vision._processor.get().value,
    ):  # from here on one small tile, not seventeen
        each.image_processor.do_image_splitting, each.image_seq_len = False, 16
        each.image_processor.max_image_size = {"longest_edge": 256}

    batch = engine.rollout([chat(seen), chat(asked)], temperature=0, max_new_tokens=8)
    for row, parts in enumerate((seen, [{"type": "text", "text": asked}])):
        expected = model.generate(**inputs_of(parts), do_sample=False, max_new_tokens=8)[0].tolist()
        assert batch.prompt_ids[row] + batch.completion_ids[row] == expected
    description, answer = engine.tokenizer.batch_decode(batch.completion_ids)
    assert "circle" in description.lower()
    assert "Paris" in answer


def test_a_prompt_that_built_on_a_failed_image_leaves_no_bad_pages(make_seer):
    seer = make_seer("qwen3_vl", chunked_prefill_size=32)
    short, long = ("@ " + " ".join(WORDS.split()[:15]), WIDE), (f"@ {WORDS} {WORDS} {WORDS}", WIDE)
    seer.watch_tower(failures={0})
    for call in all_at_once(seer, short, long):
        assert call.exception(PATIENCE)
    for _ in range(2):
        seer.assert_serves(long)


def test_images_beyond_the_context_are_not_read(make_engine):
    engine = make_engine(tiny_vision_model("qwen2_vl"), tiny_processor("qwen2_vl"), context_length=100)
    with pytest.raises(ValueError, match="images have more tokens than the context length of 100"):
        engine.rollout([[1]], image_data=[[picture(64, 64), picture(64, 64, 1), "not an image"]])


def test_a_call_whose_images_would_fill_the_host_is_refused(make_engine, monkeypatch):
    engine = make_engine(model_of("qwen2_vl"), processor_of("qwen2_vl"))
    monkeypatch.setattr(attachments.psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(OutOfMemoryError, match="first 2 images take"):
        engine.rollout([placeholder("qwen2_vl")] * 3, image_data=[picture(64, 64, seed) for seed in range(3)])
