"""One server, launched as LLaMA-Factory does, on a mixture of experts with a value head and an adapter."""

import asyncio
import base64
import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from plain_http import PROMPT, Command, Http, assert_logprobs, assert_survives_odd_values, request
from safetensors.torch import save_file
from serving import until, with_adapter
from support import tiny_model
from tiny_tokenizers import byte_level

from rollout import RolloutClient

TOKENIZER = byte_level()
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
CHAT_IDS = TOKENIZER.apply_chat_template(CHAT, return_dict=False)
HEAD = {"v_head.summary.weight": torch.linspace(-1, 1, 64)[None], "v_head.summary.bias": torch.tensor([0.5])}
FLAGS = """
    --dtype auto --context-length 256 --mem-fraction-static 0.7 --tp-size 1 --download-dir None
    --max-loras-per-batch 1 --lora-backend triton --lora-paths lora0=adapter --disable-radix-cache
    --enable-return-routed-experts --max-batch-size 4
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


@pytest.fixture(scope="module")
def adapted(model):
    return with_adapter(model, targets=("q_proj", "v_proj"))


@pytest.fixture(scope="module")
def http(model, adapted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    for part, name in ((model, "model"), (TOKENIZER, "model"), (adapted, "adapter")):
        part.save_pretrained(folder / name)
    save_file(HEAD, folder / "model" / "value_head.safetensors")
    with Command("model", folder, *FLAGS.split()) as command:
        yield command.ready()
        assert "Traceback" not in command.log


@pytest.fixture
def client(http):
    with RolloutClient(http.url) as client:
        yield client


@torch.no_grad()
def reward(model, ids):
    hidden = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    return pytest.approx(torch.nn.functional.linear(hidden, *HEAD.values()).item(), abs=1e-4)


@torch.no_grad()
def experts(model, ids):
    """[tokens - 1, layers, 2], each token's in rising order."""
    logits = model(torch.tensor([ids[:-1]]), output_router_logits=True).router_logits
    return np.sort(torch.stack(logits, 1).topk(2).indices.numpy())


def test_llama_factory_names_its_adapter(http, adapted):
    assert [each["id"] for each in http.get("/v1/models")["data"]] == ["model", "lora0"]
    assert_logprobs(adapted, PROMPT, http.post("/generate", request(lora_request=["lora0"])))


def test_routed_experts_for_slime_and_for_the_client(http, client, model):
    assert http.get("/server_info")["enable_return_routed_experts"] is True
    reply = http.post("/generate", request(return_routed_experts=True))
    routed = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), "<i4").reshape(-1, 2, 2)
    assert np.array_equal(np.sort(routed), experts(model, PROMPT + reply["output_ids"]))
    later = http.post("/generate", request(return_routed_experts=True, routed_experts_start_len=10))
    routed = np.frombuffer(base64.b64decode(later["meta_info"]["routed_experts"]), "<i4").reshape(-1, 2, 2)
    assert np.array_equal(np.sort(routed), experts(model, PROMPT + later["output_ids"])[10:])
    begun = client.rollout([PROMPT] * 2, n=2, max_new_tokens=[3, 12], return_routed_experts=True, finish_groups=1)
    assert begun.aborted_rows == [2, 3]
    batch = client.continue_rollout(begun)
    for routed, completion in zip(batch.routed_experts, batch.completion_ids, strict=True):
        assert np.array_equal(np.sort(routed), experts(model, PROMPT + completion))


@pytest.mark.parametrize(("method", "path"), [("POST", "/classify"), ("PUT", "/classify"), ("POST", "/judge")])
@pytest.mark.parametrize(
    ("key", "given", "ids"),
    [("text", "the cat", TOKENIZER.encode("the cat")), ("input_ids", PROMPT, PROMPT), ("conv", CHAT, CHAT_IDS)],
    ids=["text", "input_ids", "conv"],
)
def test_rewards_in_sglangs_shapes(http, model, adapted, method, path, key, given, ids):
    one = http.send(method, path, {key: given, "rid": "mine"}).json()
    assert one["embedding"] == [reward(model, ids)]
    assert (one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) == ("mine", len(ids))
    both = http.send(method, path, {key: [given] * 2, "rid": "mine", "lora_path": [None, "lora0"]}).json()
    assert [each["embedding"] for each in both] == [[reward(model, ids)], [reward(adapted, ids)]]
    assert [each["meta_info"]["id"] for each in both] == ["mine_0", "mine_1"]


def test_the_client_scores(client, model, adapted):
    assert client.score([CHAT, np.array(PROMPT)]) == [reward(model, CHAT_IDS), reward(model, PROMPT)]
    assert asyncio.run(client.async_score([PROMPT], lora_path="lora0")) == [reward(adapted, PROMPT)]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/encode", {"text": "a"}, "with is_embedding=True"),
        ("/v1/embeddings", {"input": "a"}, "with is_embedding=True"),
        ("/classify", {"text": "a", "conv": CHAT}, "give one of text, input_ids and conv"),
        ("/classify", {"text": [[1]]}, "text must be a string"),
        ("/classify", {"text": ["a", ""]}, "prompt 1: the prompt is empty"),
        ("/classify", {"text": "a", "dimensions": 1}, "not to scores"),
        ("/classify", {"text": "a", "video_data": "a"}, "reads no videos"),
        ("/judge", {"conv": [CHAT] * 5}, "--max-batch-size"),
        ("/score", {"prompts": ["a"] * 5}, "--max-batch-size"),
        ("/score", {"prompts": ["a"], "options": {"temperature": 1}}, "unknown argument 'temperature'"),
    ],
)
def test_what_cannot_be_scored_is_refused(http, path, body, message):
    assert message in http.refusal(path, body)


def test_a_generating_model_has_no_rewards(shared_server):
    assert "needs a sequence classifier" in Http(shared_server.url).refusal("/classify", {"text": "a"})


def test_odd_values(http):
    assert_survives_odd_values(http, "/classify", {"text": "a"}, ["text", "lora_path", "rid", "dimensions"])
    assert_survives_odd_values(http, "/judge", {"conv": CHAT}, ["conv"])
    assert_survives_odd_values(http, "/score", {"prompts": ["a"]}, ["prompts", "options"])


@pytest.mark.parametrize(("path", "body"), [("/classify", {"text": ["a", "b"]}), ("/score", {"prompts": ["a", "b"]})])
def test_a_client_that_leaves_frees_its_samples(http, path, body):
    http.post("/pause_generation")
    with closing(HTTPConnection(urlsplit(http.url).netloc)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        until(lambda: http.load() == (0, 2))
    until(lambda: http.load() == (0, 0))
    waiting = http.later(path, body)
    until(lambda: http.load() == (0, 2))
    http.post("/continue_generation")
    assert waiting.result().ok


def test_items_are_scored_by_the_head_unless_there_are_labels(http, model):
    reply = http.post("/v1/score", {"query": "the", "items": [" cat", " dog"]})
    assert reply["scores"] == [[reward(model, TOKENIZER.encode(text))] for text in ("the cat", "the dog")]
