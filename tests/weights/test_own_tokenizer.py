"""The tokenizer that the engine finds by itself is the model's, or there is an error that asks for it."""

import json

import pytest
import torch
from saving import HubCache, adapted, edit_json, gap, save
from support import VOCAB, tiny_model
from tiny_tokenizers import BOS, EOS, TURN, byte_level, sentencepiece
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer
from vision_models import tiny_processor, tiny_vision_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

load = AutoModelForCausalLM.from_pretrained
A, B = (tiny_model(seed=seed, bos_token_id=BOS, eos_token_id=EOS) for seed in range(2))
SIZE = len(byte_level())  # the model's embedding is padded beyond it


def extended(count=1):
    tokenizer = byte_level()
    tokenizer.add_tokens([f"<new{index}>" for index in range(count)])
    return tokenizer


def with_template(template):
    tokenizer = byte_level()
    tokenizer.chat_template = template
    return tokenizer


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        parameter += 0.05 * torch.sin(100 * parameter)
    return model


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", A, byte_level())


@pytest.mark.parametrize("added", [1, VOCAB], ids=["within the padding", "beyond it"])
def test_a_resized_model_needs_its_tokenizer(make_engine, folder, added):
    model, tokenizer = load(folder), extended(added)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for wrapped in model, adapted(model):
        with pytest.raises(ValueError, match=r"resized.*tokenizer="):
            make_engine(wrapped)
    assert make_engine(model, tokenizer).tokenize("<new0>") == [BOS, SIZE]
    assert gap(make_engine(model, skip_tokenizer_init=True), model) < 1e-4


def test_changed_special_tokens_need_the_tokenizer(make_engine, folder):
    for part, name, token in [
        ("config", "eos_token_id", TURN),
        ("config", "bos_token_id", TURN),
        ("config", "pad_token_id", SIZE),
        ("generation_config", "eos_token_id", [EOS, SIZE]),
    ]:
        model = load(folder)
        setattr(getattr(model, part), name, token)
        with pytest.raises(ValueError, match=rf"{name} has been changed.*tokenizer="):
            make_engine(model)


def test_what_trainers_do_to_a_model_leaves_it_its_tokenizer(make_engine, folder):
    padded, trimmed = load(folder), load(folder)
    padded.config.pad_token_id, padded.generation_config.eos_token_id = EOS, [EOS, TURN]
    trimmed.resize_token_embeddings(SIZE)
    fresh = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for model in padded, trimmed, fresh, trained(load(folder)), load(folder, dtype=torch.bfloat16):
        assert make_engine(model).tokenizer.get_vocab() == byte_level().get_vocab()


def test_a_folder_that_now_holds_another_model(make_engine, folder):
    model = trained(load(folder))
    save(folder, B, sentencepiece())
    with pytest.raises(ValueError, match=r"unrelated.*tokenizer="):
        make_engine(model)


def test_a_model_from_a_subfolder(make_engine, folder):
    save(folder / "other", B, extended())
    model = load(folder, subfolder="other")
    assert len(make_engine(model).tokenizer) == SIZE + 1
    assert len(make_engine(load(folder)).tokenizer) == SIZE
    with pytest.raises(ValueError, match="tokenizer="):
        make_engine(trained(model))

    save(folder / "same", A, extended())
    with pytest.raises(ValueError, match=r"may have come from.*<new0>.*tokenizer="):
        make_engine(load(folder, subfolder="same"))


def test_a_model_of_another_revision(make_engine, tmp_path, monkeypatch):
    hub = HubCache(tmp_path, monkeypatch)
    hub.add("org/model", A, byte_level())
    hub.add("org/model", B, extended(), revision="v2")
    assert len(make_engine("org/model", revision="v2", tokenizer_path="org/model").tokenizer) == SIZE + 1
    assert len(make_engine(load("org/model")).tokenizer) == SIZE
    assert len(make_engine(load("org/model", revision="v2")).tokenizer) == SIZE + 1
    assert len(make_engine(trained(load("org/model", revision="v2"))).tokenizer) == SIZE + 1


def test_a_tokenizer_that_is_too_large_for_the_model(make_engine):
    with pytest.raises(ValueError, match="ids up to"):
        make_engine(tiny_model(vocab_size=256), byte_level())
    tokenizer = extended(VOCAB)
    with pytest.raises(ValueError, match="vocabulary"):
        make_engine(A, tokenizer).rollout([f"<new{VOCAB - 1}>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        make_engine(A, tokenizer)


def test_an_update_from_disk_with_another_tokenizer(make_engine, tmp_path, folder):
    other_eos = byte_level()
    other_eos.eos_token = "<|turn|>"
    engine = make_engine(folder)
    for index, (tokenizer, difference) in enumerate(
        [(extended(), "<new0>"), (sentencepiece(), "the token"), (with_template("x"), "template"), (other_eos, "EOS")]
    ):
        with pytest.raises(ValueError, match=f"differs from the engine's in .*{difference}"):
            engine.update_weights_from_disk(save(tmp_path / str(index), B, tokenizer))
    assert gap(engine, A) < 1e-4

    saved_again = save(tmp_path / "again", B, AutoTokenizer.from_pretrained(folder, padding_side="left"))
    for taker, source in [
        (engine, saved_again),
        (engine, save(tmp_path / "bare", B)),
        (make_engine(folder, skip_tokenizer_init=True), tmp_path / "1"),
        (make_engine(folder, extended()), tmp_path / "2"),
        (make_engine(folder, sentencepiece()), save(tmp_path / "as before", B, byte_level())),
    ]:
        taker.update_weights_from_disk(source)
        assert gap(taker, B) < 1e-4


def test_a_text_model_has_the_template_of_its_tokenizer(make_engine, folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "of a processor"}))
    edit_json(folder / "tokenizer_config.json", chat_template="older")
    assert make_engine(folder).tokenizer.chat_template == AutoTokenizer.from_pretrained(folder).chat_template
    (folder / "chat_template.jinja").unlink()
    assert make_engine(folder).tokenizer.chat_template == AutoTokenizer.from_pretrained(folder).chat_template == "older"


def test_a_vision_model_has_the_template_of_its_processor(make_engine, tmp_path):
    save(tmp_path, tiny_vision_model("idefics3"), tiny_processor("idefics3"))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "beside the jinja file"}))
    assert make_engine(tmp_path).tokenizer.chat_template == AutoProcessor.from_pretrained(tmp_path).chat_template
    edit_json(tmp_path / "processor_config.json", chat_template="in its configuration")
    assert make_engine(tmp_path).tokenizer.chat_template == AutoProcessor.from_pretrained(tmp_path).chat_template
