"""Images on transformers' modules: right where they are only embeddings, and otherwise refused or announced."""

import pytest
import torch
import transformers
from media_models import model_of, placeholders, processor_of
from support import VOCAB, assert_matches, random_prompts, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText
from vision_models import never_drawn, picture, reference, tiny_processor, tiny_vision_model

from rollout.errors import SampleError
from weight_sync import WeightSync

TEXT, IMAGES = "w5 <image> w6 <image> " + "w7 " * 20, [picture(16, 16), picture(24, 8, seed=1)]


def processor_for(family):
    tokenizer = tiny_processor("idefics3").tokenizer
    if family == "llava":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    if family == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
        tokens = {
            "image_token": "<image>",
            "image_break_token": "<global-img>",
            "image_end_token": "<end_of_utterance>",
        }
        return transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2, **tokens)
    return tiny_processor(family)


def model_for(family, seed=0, token=None):
    if family == "idefics3":
        return tiny_vision_model(family, seed)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"model_type": "clip_vision_model" if family == "llava" else "pixtral", "patch_size": 4}
    config = AutoConfig.for_model(
        family,
        text_config=tiny_model("llama" if family == "llava" else "mistral").config.to_dict(),
        vision_config={**tower, "image_size": 16 if family == "llava" else 32},
        image_token_index=token or processor_for(family).tokenizer.convert_tokens_to_ids("<image>"),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return AutoModelForImageTextToText.from_config(config).eval()


def warnings_of(caplog):
    return [each.message for each in caplog.records if each.levelname == "WARNING" and "text alone" in each.message]


@pytest.mark.parametrize("family", ["llava", "mistral3", "idefics3"])
def test_from_a_folder_from_the_cache_and_after_a_push(make_engine, tmp_path, caplog, family):
    a, b, processor = model_for(family), model_for(family, 1), processor_for(family)
    a.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, processor, model_impl="transformers", chunked_prefill_size=13)
    assert engine.stats()["images"]
    for model in (a, a, b):
        if model is b:
            WeightSync(b, engine).push()
        batch = engine.rollout([TEXT], image_data=[IMAGES], max_new_tokens=3, **never_drawn(model))
        ids, logprobs = reference(model, processor, TEXT, IMAGES, batch.completion_ids[0])
        assert (batch.prompt_ids[0], batch.logprobs[0]) == (ids, pytest.approx(logprobs.tolist(), abs=1e-4))
    assert engine.stats()["cached_tokens"] > 0
    assert warnings_of(caplog) == []


def test_an_image_that_changes_the_mask_is_refused_and_text_goes_on(make_engine):
    model = model_of("gemma3")
    engine = make_engine(model, processor_of("gemma3"), model_impl="transformers")
    for _ in range(2):
        with pytest.raises(SampleError, match="also changes their positions, their mask or later layers"):
            engine.rollout([placeholders("gemma3")["image"]], image_data=[IMAGES[0]], max_new_tokens=1)
    assert_matches(model, engine.rollout(random_prompts(9, vocab=100), max_new_tokens=1))


@pytest.mark.parametrize("source", ["live", "folder"])
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: model_for("llava", token=VOCAB), "no token of its vocabulary"),
        (lambda: tiny_vision_model("qwen2_vl"), "M-RoPE"),
    ],
)
def test_a_model_that_is_served_for_text_alone_says_so(make_engine, tmp_path, caplog, source, build, reason):
    model = build()
    model.save_pretrained(tmp_path)
    engine = make_engine(model if source == "live" else tmp_path, model_impl="transformers")
    [warning] = warnings_of(caplog)
    assert warning.startswith(f"{type(model).__name__} is served for text alone")
    assert reason in warning
    assert not engine.stats()["images"]
    with pytest.raises(ValueError, match=f"reads no images.*{reason}"):
        engine.rollout([[5]], image_data=[IMAGES[0]])
    assert_matches(model, engine.rollout(random_prompts(3, 20, vocab=100), n=2, max_new_tokens=1))


def test_a_model_that_loses_nothing_gets_no_warning(make_engine, caplog):
    make_engine(tiny_model(), model_impl="transformers")
    make_engine(tiny_vision_model("qwen2_vl"), tiny_processor("qwen2_vl"))
    assert warnings_of(caplog) == []
