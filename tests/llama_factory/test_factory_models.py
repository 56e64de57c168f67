import gc
import json

import pytest
import torch
from factory import GREEDY, HELLO, save_model, save_value_head
from llamafactory.chat import ChatModel as Reference
from PIL import Image
from serving import with_adapter
from support import tiny_model
from transformers import PreTrainedModel
from vision_models import picture, tiny_processor, tiny_vision_model

from integrations.llamafactory import ChatModel


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        with_adapter(tiny_model(), seed).save_pretrained(folder)
    save_value_head(folders[1])
    return [str(folder) for folder in folders]


def test_adapters_add_up(args, adapters, ours, make_model):
    replies = [ours.chat(HELLO)]
    for count in (1, 2):
        adapted = {**args, "adapter_name_or_path": ",".join(adapters[:count])}
        reply = make_model(adapted).chat(HELLO)
        assert reply not in replies
        assert reply == Reference(adapted).chat(HELLO)
        replies.append(reply)


@pytest.mark.parametrize("adapted", [True, False])
def test_scores_are_those_of_its_own_engine(args, adapters, tmp_path, make_model, adapted):
    if adapted:
        args = {**args, "adapter_name_or_path": ",".join(adapters)}
    else:
        args = save_model(tmp_path)
        save_value_head(tmp_path)
    ours, theirs = (make({**args, "stage": "rm"}) for make in (make_model, Reference))
    texts = ["a", " the cat sat down</s>", "ends in <pad>"]
    for call in ({}, {"max_length": 3}):
        assert ours.get_scores(texts, **call) == pytest.approx(
            theirs.get_scores(texts, **call)[:, 0].tolist(), abs=1e-4
        )
    with pytest.warns(UserWarning, match="cut to the context length of 512"):
        assert ours.get_scores(["xy" * 300]) == pytest.approx([theirs.get_scores(["xy" * 300]).item()], abs=1e-4)
    with pytest.raises(ValueError, match="list of strings"):
        ours.get_scores("a")
    with pytest.raises(ValueError, match="stage=sft"):
        ours.chat(HELLO)


def test_added_tokens_grow_the_vocabulary(args, make_model):
    args = {**args, "add_special_tokens": ",".join(f"<new{index}>" for index in range(60))}
    chat, models = [{"role": "user", "content": "a<new59>"}], []
    for make in (make_model, Reference):
        torch.manual_seed(0)  # the new rows are random
        models.append(make(args))
    assert models[0].engine.tokenizer.convert_tokens_to_ids("<new59>") >= 320
    assert models[0].chat(chat) == models[1].chat(chat)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn", "original_max_position_embeddings": 512},
        {"rope_type": "llama3", "original_max_position_embeddings": 512, "low_freq_factor": 1, "high_freq_factor": 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling_doubles_the_context(tmp_path, make_model, rope):
    """Its own engine fails on the argument, so the reference reads the scaling from a checkpoint."""
    plain = save_model(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 3000.0})
    rope = {**rope, "rope_theta": 3000.0, "factor": 2.0}
    scaled = save_model(tmp_path / "scaled", rope_parameters=rope, max_position_embeddings=1024)
    chat = [{"role": "user", "content": "xyz" * 200}]
    reply = make_model({**plain, "rope_scaling": rope["rope_type"]}).chat(chat)
    assert reply == Reference(scaled).chat(chat) != Reference(plain).chat(chat)


def test_the_engine_has_the_only_copy_in_infer_dtype(args, adapters, make_model):
    def live_models():
        return sum(issubclass(type(each), PreTrainedModel) for each in gc.get_objects())

    gc.collect()
    before = live_models()
    model = make_model({**args, "adapter_name_or_path": adapters[1], "stage": "rm", "infer_dtype": "bfloat16"})
    assert live_models() == before
    assert model.engine.model.stats()["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"num_beams": 4}, "num_beams"),
        ({"quantization_bit": 4}, "quantization_bit"),
        ({"stage": "rm"}, "no value_head.safetensors"),
        ({"rollout_config": {"dtype": "float16"}}, "infer_dtype"),
        ({"rollout_config": {"contxt_length": 5}}, "contxt_length"),
        ({"rollout_config": "fast"}, "rollout_config must be a mapping"),
        ({"rope_scaling": "yarn", "rollout_config": {"json_model_override_args": {}}}, "cannot be combined"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(args, more, cause):
    with pytest.raises(ValueError, match=cause):
        ChatModel({**args, **more})


def test_a_quantised_checkpoint_is_refused(tmp_path):
    args, path = save_model(tmp_path), tmp_path / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(ValueError, match="is quantised"):
        ChatModel(args)


def test_a_configuration_for_vllm_runs_with_warnings(args, ours, make_model):
    with pytest.warns(UserWarning, match="infer_backend=vllm"), pytest.warns(UserWarning, match="vllm_maxlen"):
        model = make_model({**args, "infer_backend": "vllm", "vllm_maxlen": 64, "trust_remote_code": True})
    assert model.chat(HELLO) == ours.chat(HELLO)


@pytest.mark.parametrize(("family", "template"), [("qwen2_5_vl", "qwen2_vl"), ("qwen3_vl", "qwen3_vl_nothink")])
def test_images(tmp_path, make_model, monkeypatch, family, template):
    processor = tiny_processor(family)
    processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    processor.save_pretrained(tmp_path)
    tiny_vision_model(family).save_pretrained(tmp_path)
    args = {"model_name_or_path": str(tmp_path), "template": template, "image_max_pixels": 1600, **GREEDY}
    ours, theirs = make_model(args), Reference(args)

    # Its engine omits the input from which Qwen derives the positions of image tokens. Its trainer does not.
    model, generate = theirs.engine.model, theirs.engine.model.generate
    monkeypatch.setattr(
        model,
        "generate",
        lambda **call: generate(**call, mm_token_type_ids=(call["inputs"] == model.config.image_token_id).int()),
    )
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    picture(48, 32).save(photo := tmp_path / "photo.jpg", exif=exif)
    replies = []
    for text, images in (
        ("w5 w6", None),
        ("w5 w6", [picture(120, 60)]),  # more than image_max_pixels
        ("w5 w6", [picture(120, 60, seed=1)]),
        ("w5 <image> w6 <image>", [str(photo), picture(10, 12).convert("L")]),
    ):
        chat = [{"role": "user", "content": text}]
        reply = ours.chat(chat, images=images)
        assert reply not in replies
        assert chat[0]["content"] == text
        assert reply == theirs.chat(chat, images=images)
        replies.append(reply)
    with pytest.raises(ValueError, match="cannot be read"):
        ours.chat(HELLO, images=[str(tmp_path / "absent.png")])
