"""Adapters on a running server: by SGLang's routes, the client, WeightSync and OpenAI's `model`."""

import json
import pickle
from functools import partial

import openai
import pytest
import torch
import torch_sender
from peft import get_peft_model_state_dict
from plain_http import PROMPT, Http, assert_logprobs, request
from serving import with_adapter
from support import assert_matches, reference_logprobs
from transformers import AutoModelForCausalLM

from weight_sync import WeightSync
from weight_sync.transport import links


@pytest.fixture
def http(server):
    yield Http(server.url)
    for name in server.stats()["adapters"]:
        server.unload_lora_adapter(name)


@pytest.fixture
def adapted(saved):
    return with_adapter(saved[0].model)


def as_verl_sends(model):
    settings = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    return {name: tensor.clone() for name, tensor in get_peft_model_state_dict(model).items()}, settings


def assert_serves(server, model, name):
    assert_matches(model, server.rollout([PROMPT], n=2, max_new_tokens=4, lora_path=name))


def test_load_use_and_unload(http, server, saved, adapted, tmp_path):
    adapted.save_pretrained(tmp_path)
    loaded = http.post("/load_lora_adapter", {"lora_name": "a", "lora_path": str(tmp_path), "pinned": True})
    assert (loaded["success"], loaded["error_message"], list(loaded["loaded_adapters"])) == (True, "", ["a"])
    replies = http.post("/generate", request(input_ids=[PROMPT] * 2, lora_path=["a", None]))
    for model, reply in zip((adapted, saved[0].model), replies, strict=True):
        assert_logprobs(model, PROMPT, reply)
    expected = reference_logprobs(adapted, PROMPT, [5, 6]).tolist()
    assert server.logprobs([PROMPT], [[5, 6]], lora_path="a")[0] == pytest.approx(expected, abs=1e-4)

    refused = http.send("POST", "/unload_lora_adapter", {"lora_name": "b"})
    assert (refused.status_code, refused.json()["success"]) == (400, False)
    assert "there is no adapter 'b'" in refused.json()["error_message"]
    assert list(refused.json()["loaded_adapters"]) == ["a"]
    assert http.post("/unload_lora_adapter", {"lora_name": "a"})["loaded_adapters"] == {}
    assert "there is no adapter 'a'" in http.refusal("/generate", request(lora_path="a"))


@pytest.mark.parametrize("form", ["handles", "by_value", "flattened", "older"])
def test_tensors_as_sglangs_clients_send_them(http, server, adapted, form):
    tensors, settings = as_verl_sends(adapted)
    value = torch_sender.flatten(tensors.items()) if form == "flattened" else tensors
    payload = torch_sender.encode(pickle.dumps(value) if form == "by_value" else torch_sender.dumps(value))
    body = {"serialized_tensors": payload} if form == "older" else {"serialized_named_tensors": [payload]}
    body["load_format"] = "flattened_bucket" if form == "flattened" else None
    http.post("/load_lora_adapter_from_tensors", {"lora_name": "a", "config_dict": settings, **body})
    assert_serves(server, adapted, "a")


@pytest.mark.parametrize(
    ("value", "fields", "message"),
    [
        ({"a": eval}, {}, "'builtins.eval', which is not allowed"),
        ({"a": 1}, {}, "a is not a tensor"),
        (5, {}, "pairs, or a dict"),
        ({"a": torch.ones(1)}, {}, "not LoRA's A or B"),
        ({"a": torch.ones(1)}, {"config_dict": None}, "config_dict must be a dict"),
        ({}, {"serialized_named_tensors": ["*"]}, "not base64"),
        ({}, {"serialized_named_tensors": ["", ""]}, "tp_size is 1"),
        ({}, {"serialized_named_tensors": None}, "give either"),
        ({}, {"added_tokens_config": {"a": 1}}, "added_tokens_config is not supported"),
    ],
)
def test_a_bad_payload_is_refused(shared_server, value, fields, message):
    body = {"lora_name": "a", "config_dict": {}, "serialized_named_tensors": [torch_sender.encode(pickle.dumps(value))]}
    assert message in Http(shared_server.url).refusal("/load_lora_adapter_from_tensors", {**body, **fields})


def test_the_client_loads_a_folder_a_live_model_and_tensors(http, server, saved, tmp_path):
    models = [with_adapter(saved[0].model, seed) for seed in range(3)]
    models[0].save_pretrained(tmp_path)
    server.load_lora_adapter("a", tmp_path)
    server.load_lora_adapter("b", models[1])
    assert_serves(server, models[0], "a")
    server.load_lora_adapter_from_tensors("a", *as_verl_sends(models[2]))
    for model, name in ((models[2], "a"), (models[1], "b"), (saved[0].model, None)):
        assert_serves(server, model, name)
    assert server.weight_version == 0


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_a_later_push_sends_only_the_adapter(http, server, saved, transport, monkeypatch):
    model, sent, write = with_adapter(saved[1].model), [], links._Update.write
    monkeypatch.setattr(links._Update, "write", lambda self, bucket: (sent.extend(dict(bucket)), write(self, bucket)))
    with WeightSync(model, server, transport, adapter="a") as sync:
        assert sync.push() == 1
        assert_serves(server, model, "a")
        with torch.no_grad():
            for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
                parameter *= -1.5
        sent.clear()
        assert sync.push() == 2
    assert len(sent) == 12
    assert all(".lora_" in name for name in sent)
    assert_serves(server, model, "a")
    assert_serves(server, saved[1].model, None)


def test_an_adapter_for_another_base_is_refused_unless_the_caller_insists(http, server, saved, tmp_path):
    other = with_adapter(AutoModelForCausalLM.from_pretrained(saved[1].folder))
    other.save_pretrained(tmp_path)
    for load in (
        partial(server.load_lora_adapter, "a", tmp_path),
        partial(server.load_lora_adapter, "a", other),
        partial(server.load_lora_adapter_from_tensors, "a", *as_verl_sends(other)),
    ):
        with pytest.raises(ValueError, match="check_base=False"):
            load()
        load(check_base=False)
        assert_serves(server, with_adapter(saved[0].model), "a")
        server.unload_lora_adapter("a")


def test_openai_chooses_an_adapter(http, server, saved, adapted):
    for name in ("org/a:1", "b"):
        server.load_lora_adapter(name, adapted)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:

        def complete(model, **extra):
            extra = {"return_token_ids": True, **extra}
            return client.completions.create(model=model, prompt=PROMPT, max_tokens=3, logprobs=0, extra_body=extra)

        listed = [(model.id, model.parent) for model in client.models.list()]
        assert listed == [("tiny", None), ("org/a:1", "tiny"), ("b", "tiny")]
        assert client.models.retrieve("tiny:b").id == "b"
        for reply in (complete("org/a:1"), complete("tiny:org/a:1"), complete("tiny", lora_path="org/a:1")):
            expected = reference_logprobs(adapted, PROMPT, reply.choices[0].token_ids).tolist()
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
            assert reply.model == "org/a:1"
        for name in ("c", "tiny:c", "other:b"):
            with pytest.raises(openai.NotFoundError, match="with the adapters org/a:1, b"):
                complete(name)
        with pytest.raises(openai.BadRequestError, match="but lora_path names 'b'"):
            complete("org/a:1", lora_path="b")
