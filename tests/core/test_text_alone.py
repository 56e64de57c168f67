"""A multimodal checkpoint whose tower the engine cannot run."""

import pytest
import torch
from support import assert_matches, random_prompts, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText
from vision_models import tiny_processor, tiny_vision_model


def warnings_of(caplog):
    return [each.message for each in caplog.records if each.levelname == "WARNING" and "text alone" in each.message]


@pytest.fixture(scope="module")
def llava():
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = tiny_model("llama").config.to_dict()
    config = AutoConfig.for_model("llava", text_config=text, vision_config=tower, image_token_index=text["vocab_size"])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("source", ["live", "folder"])
def test_it_is_served_for_text_with_one_warning(make_engine, llava, tmp_path, caplog, source):
    llava.save_pretrained(tmp_path)
    engine = make_engine(llava if source == "live" else tmp_path)
    [warning] = warnings_of(caplog)
    assert warning.startswith("LlavaForConditionalGeneration is served for text alone")
    assert_matches(llava, engine.rollout(random_prompts(3, 20), n=2, max_new_tokens=4))


def test_a_model_that_loses_nothing_gets_no_warning(make_engine, caplog):
    make_engine(tiny_model(), model_impl="transformers")
    make_engine(tiny_vision_model("qwen2_vl"), tiny_processor("qwen2_vl"))
    assert warnings_of(caplog) == []
