"""/inference/v1/generate, against transformers' forward pass."""

import json

import pytest
import torch
from plain_http import PROMPT, Http, assert_logprobs, events
from serving import until, with_adapter
from support import random_prompts, reference_logits, reference_logprobs
from tiny_tokenizers import EOS, byte_level

from rollout.server.vllm.schema import SamplingParams

PATH = "/inference/v1/generate"


@pytest.fixture
def http(server):
    return Http(server.url)


def body(fields=None, **sampling):
    sampling = {"max_tokens": 6, "logprobs": 0, "seed": 1, **sampling}
    return {"token_ids": PROMPT, "sampling_params": sampling, **(fields or {})}


def only_choice(http, fields=None, **sampling):
    [choice] = http.post(PATH, body(fields, **sampling))["choices"]
    return choice


def logprobs_of(choice):
    content = choice["logprobs"]["content"]
    assert [entry["token_id"] for entry in content] == choice["token_ids"] != []
    assert [entry["token"] for entry in content] == [f"token_id:{token}" for token in choice["token_ids"]]
    return [entry["logprob"] for entry in content]


def assert_drawn_from(model, choice, temperature=1.0):
    expected = reference_logprobs(model, PROMPT, choice["token_ids"], temperature)
    assert logprobs_of(choice) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_group(http, saved, temperature):
    sent = body({"request_id": "r", "model": "tiny", "return_token_ids": True}, n=3, temperature=temperature, top_k=-1)
    reply = http.post(PATH, sent)
    assert (reply["request_id"], reply["model"], reply["prompt_token_ids"]) == ("r", "tiny", PROMPT)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (40, 18)
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == (3 if temperature else 1)
    for index, choice in enumerate(reply["choices"]):
        assert_drawn_from(saved[0].model, choice, temperature or 1)
        assert (choice["index"], choice["finish_reason"], choice["sampling_mask"]) == (index, "length", None)
        assert choice["weight_versions"] == [{"version": "0", "start": 0, "end": 6}]
    again = http.post(PATH, sent)["choices"]
    assert [choice["token_ids"] for choice in again] == [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize("narrowing", [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}])
def test_logprobs_are_normalised_over_the_sampling_mask(http, saved, narrowing):
    choice = only_choice(http, temperature=0.8, **narrowing)
    logits = reference_logits(saved[0].model, PROMPT, choice["token_ids"]) / 0.8
    for row, token, logprob, mask in zip(
        logits, choice["token_ids"], logprobs_of(choice), choice["sampling_mask"], strict=True
    ):
        assert set(mask) == set(row.topk(len(mask)).indices.tolist())
        assert len(mask) == 5 if "top_k" in narrowing else len(mask) < 100
        assert logprob == pytest.approx((row[token] - row[mask].logsumexp(0)).item(), abs=1e-4)
    unscored = only_choice(http, logprobs=None, **narrowing)
    assert (unscored["logprobs"], unscored["sampling_mask"]) == (None, None)


def test_top_and_prompt_logprobs_each_have_their_own_count(http, saved):
    reply = http.post(PATH, body(logprobs=3, prompt_logprobs=1, temperature=2))
    [choice], [first, *scored] = reply["choices"], reply["prompt_logprobs"]
    drawn = (reference_logits(saved[0].model, PROMPT, choice["token_ids"]) / 2).log_softmax(-1)
    tops = [{top["token_id"]: top for top in entry["top_logprobs"]} for entry in choice["logprobs"]["content"]]
    given = reference_logits(saved[0].model, PROMPT[:1], PROMPT[1:]).log_softmax(-1)  # at temperature 1
    scored = [{int(token): facts for token, facts in position.items()} for position in scored]
    assert first is None
    for count, rows, tokens, positions in ((3, drawn, choice["token_ids"], tops), (1, given, PROMPT[1:], scored)):
        for row, token, position in zip(rows, tokens, positions, strict=True):
            ranks = {top: rank for rank, top in enumerate(row.topk(count).indices.tolist(), 1)}
            ranks = {token: 1 + int((row > row[token]).sum()), **ranks}
            assert [(each, facts["rank"]) for each, facts in position.items()] == [*ranks.items()]
            assert [facts["logprob"] for facts in position.values()] == pytest.approx(row[[*position]], abs=1e-4)


def test_how_a_sample_ends(http):
    ids = only_choice(http)["token_ids"]
    stopped = only_choice(http, stop_token_ids=[ids[2]])
    assert (stopped["token_ids"], stopped["finish_reason"], stopped["stop_reason"]) == (ids[:3], "stop", ids[2])
    ended = only_choice(http, logit_bias={EOS: 100}, min_tokens=2)
    assert (ended["token_ids"][2:], ended["finish_reason"], ended["stop_reason"]) == ([EOS], "stop", None)
    assert only_choice(http, structured_outputs={"regex": "abc"}, stop=["b"])["stop_reason"] == "b"
    for max_tokens in (None, 100):  # the context is 512
        cut = only_choice(http, {"token_ids": random_prompts(490)[0]}, max_tokens=max_tokens, ignore_eos=True)
        assert (len(cut["token_ids"]), cut["finish_reason"]) == (22, "length")


@pytest.mark.parametrize(
    ("structure", "texts"),
    [
        ({"regex": "[ab]c"}, ["ac", "bc"]),
        ({"choice": ['a "b"\n', "é.\\"]}, ['a "b"\n', "é.\\"]),
        ({"grammar": 'root ::= "x" | "yz"'}, ["x", "yz"]),
        ({"json": {"type": "boolean"}, "disable_any_whitespace": False}, ["true", "false"]),
    ],
)
def test_structured_outputs_have_a_mask(http, saved, structure, texts):
    choice = only_choice(http, structured_outputs=structure, max_tokens=12)
    assert byte_level().decode(choice["token_ids"], skip_special_tokens=True) in texts
    row, mask = reference_logits(saved[0].model, PROMPT, choice["token_ids"])[0], choice["sampling_mask"][0]
    assert 1 < len(mask) < 10
    expected = row[choice["token_ids"][0]] - torch.logsumexp(row[mask], 0)
    assert logprobs_of(choice)[0] == pytest.approx(expected.item(), abs=1e-4)


def test_a_stream_joins_to_the_whole(http):
    sent = body({"return_token_ids": True}, n=2, top_k=4)
    whole = http.post(PATH, sent)
    sent |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(http.send("POST", PATH, sent).content)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 52)
    assert [chunk["prompt_token_ids"] for chunk in chunks] == [PROMPT, *[None] * (len(chunks) - 1)]
    for choice in whole["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == choice["index"]]
        for name in ("token_ids", "sampling_mask"):
            assert [each for part in parts for each in part[name]] == choice[name]
        assert [each for part in parts for each in logprobs_of(part)] == pytest.approx(logprobs_of(choice), abs=1e-4)
        assert (parts[-1]["finish_reason"], parts[-1]["weight_versions"]) == ("length", choice["weight_versions"])


def test_only_equal_salts_share_a_prefix(http):
    usages = [http.post(PATH, body({"cache_salt": salt}))["usage"] for salt in "aab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32, 0]


def test_adapters(http, saved, tmp_path):
    first, second = (with_adapter(saved[0].model, seed) for seed in (1, 2))
    first.save_pretrained(tmp_path / "1")
    second.save_pretrained(tmp_path / "2")
    load, again = ({"lora_name": "a", "lora_path": str(tmp_path / name)} for name in "12")
    assert http.send("POST", "/v1/load_lora_adapter", load).ok
    assert "is already loaded" in http.refusal("/v1/load_lora_adapter", again)
    assert "a name of the served model" in http.refusal("/v1/load_lora_adapter", {**load, "lora_name": "tiny"})
    assert_drawn_from(first, only_choice(http, {"model": "a"}))
    assert http.send("POST", "/v1/load_lora_adapter", {**again, "load_inplace": True}).ok
    assert_drawn_from(second, only_choice(http, {"model": "a"}))
    assert_drawn_from(saved[0].model, only_choice(http))
    assert http.send("POST", "/v1/unload_lora_adapter", {"lora_name": "a"}).ok
    assert "no adapter 'a'" in http.refusal("/v1/unload_lora_adapter", {"lora_name": "a"}, 404)
    assert "'a' is not served" in http.refusal(PATH, body({"model": "a"}), 404)


def test_the_next_adapter_comes_and_the_last_goes_while_samples_run(http, saved, tmp_path):
    models = {name: with_adapter(saved[0].model, seed) for seed, name in enumerate("abc")}
    loads = {name: {"lora_name": name, "lora_path": str(tmp_path / name)} for name in models}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    assert all(http.send("POST", "/v1/load_lora_adapter", loads[name]).ok for name in "ab")
    running = http.start_slow(lora_path="b")
    assert http.send("POST", "/v1/load_lora_adapter", loads["c"]).ok
    assert http.send("POST", "/v1/unload_lora_adapter", {"lora_name": "a"}).ok
    assert_drawn_from(models["c"], only_choice(http, {"model": "c"}))
    http.post("/abort_requests", {})
    assert running.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert_logprobs(models["b"], PROMPT, running.result().json())
    assert all(http.send("POST", "/v1/unload_lora_adapter", {"lora_name": name}).ok for name in "bc")


def test_abort_by_request_id(http):
    http.post("/pause")
    calls = [http.later(PATH, body({"request_id": name}, n=2)) for name in "abc"]
    until(lambda: http.load() == (0, 6))
    http.post("/abort_requests", {"request_ids": ["a", "unknown"]})
    assert [choice["finish_reason"] for choice in calls[0].result().json()["choices"]] == ["abort", "abort"]
    assert http.load() == (0, 4)
    http.post("/abort_requests", {})
    assert [call.result().json()["choices"][0]["token_ids"] for call in calls[1:]] == [[], []]


def test_what_is_not_honoured_is_refused_by_name(http):
    for sent, words in [
        (body({"features": {"mm_hashes": {}}}), "features is not supported"),
        (body({"content_parts": [{"type": "image_url"}]}), "content_parts is not supported"),
        (body({"kv_transfer_params": {"do_remote_decode": True}}), "kv_transfer_params"),
        (body({"output_mode": "text"}), "output_mode"),
        (body({"priority": 1}), "priority"),
        (body({"token_ids": [[1, 2]]}), "token_ids"),
        (body({"stream": True}, prompt_logprobs=0), "prompt_logprobs cannot be combined with stream"),
        (body(bad_words=["a"]), "bad_words is not supported"),
        (body(allowed_token_ids=[1]), "allowed_token_ids is not supported"),
        (body(thinking_token_budget=0), "thinking_token_budget"),
        (body(max_new_tokens=3), "max_new_tokens"),
        (body(logprobs=-1), "logprobs"),
        (body(ignore_eos=True, stop_token_ids=[5]), "ignore_eos cannot be combined"),
        (body(structured_outputs={"regex": "a", "choice": ["a"]}), "exactly one"),
        (body(structured_outputs={"structural_tag": "{}"}), "structural_tag"),
        (body(n=5000), "--max-n"),
        (body(prompt_logprobs=2000), "--max-logprobs"),
        (body({"token_ids": [1] * 513}), "maximum context length is 512"),
    ]:
        assert words in http.refusal(PATH, sent), json.dumps(sent)[:200]
    neutral = body({"features": None, "priority": 0}, bad_words=[], output_kind=2, skip_special_tokens=False)
    assert http.post(PATH, neutral)["choices"][0]["token_ids"] == only_choice(http)["token_ids"]


def test_odd_sampling_values(http):
    for name in SamplingParams.model_fields.keys() - {"max_tokens"}:
        for value in (10**400, float("nan"), [2**40], {"²": 1}):
            status = http.send("POST", PATH, data=json.dumps(body(max_tokens=1, **{name: value}))).status_code
            assert status in (200, 400), (name, value)
