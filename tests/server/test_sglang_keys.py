"""Each key of SGLang's is followed, refused or harmless. And its routes for tokens and labels."""

import pytest
import torch
from plain_http import PROMPT, Http, assert_survives_odd_values, request
from serving import with_adapter
from support import reference_logits
from tiny_tokenizers import EOS, byte_level

TOKENIZER = byte_level()
CHAT = [{"role": "user", "content": "the cat"}]


@pytest.fixture
def http(server):
    yield Http(server.url)
    for name in server.stats()["adapters"]:
        server.unload_lora_adapter(name)


def test_a_key_that_asks_for_another_result_is_refused(http):
    asking = {
        "max_thinking_tokens": 0,
        "require_reasoning": True,
        "mm_processor_kwargs": {"max_pixels": 5},
        "token_ids_logprob_rows": [[1]],
        "watermark": {"key": 1},
        "bidir_prefix_len": 3,
        "bootstrap_room": 0,
        "max_tokens": 3,
        "logprobs": True,
        "skip_special_tokens": False,
        "do_sample": False,
        "add_special_tokens": False,
        "temperature": 0,
    }
    for key, value in asking.items():
        assert http.refusal("/generate", request(**{key: value})).startswith(key)
    for path, body, key in (
        ("/encode", {"text": "a", "embedding_add_special_tokens": False}, "embedding_add_special_tokens"),
        ("/logprobs", {"prompt_ids": [[1]], "completion_ids": [[1]], "token_ids_logprob": [2]}, "token_ids_logprob"),
        ("/begin_weight_update", {"selector": "draft"}, "selector"),
        ("/update_weights_from_disk", {"model_path": "a/b", "revision": "old"}, "revision"),
        ("/update_weights_from_disk", {"model_path": ".", "abort_all_requests": True, "in_flight": "retract"}, "abort"),
        ("/abort_request", {"request_id": "a"}, "request_id"),
    ):
        assert key in http.refusal(path, body)


def test_a_misspelt_key_is_refused(http):
    for path, body, meant in (
        ("/generate", {"text": "a", "sampling_param": {}}, "sampling_params"),
        ("/generate", {"text": "a", "loraPath": "a"}, "lora_path"),
        ("/generate", {"text": "a", "temprature": 0}, "temperature"),
        ("/pause_generation", {"mod": "retract"}, "mode"),
        ("/abort_request", {"rids": ["a"]}, "rid"),
        ("/release_memory_occupation", {"keep_weight": False}, "keep_weights"),
        ("/update_weight_version", {"new_version": 1, "abort_all_request": False}, "abort_all_requests"),
    ):
        assert f"did you mean {meant!r}" in http.refusal(path, body)


def test_what_a_router_adds_changes_nothing(http):
    added = {
        "model": "unknown",
        "log_metrics": True,
        "no_logs": False,
        "background": False,
        "priority": 1,
        "return_hidden_states": False,
        "return_entropy": False,
        "require_reasoning": False,
        "mm_processor_kwargs": {},
        "routed_experts_start_len": 0,
        "bidir_prefix_len": -1,
        "extra_key": None,
        "cache_salt": "",
        "colour": "red",
    }
    plain, routed = (http.post("/generate", request(6, {"seed": 1}, **fields)) for fields in ({}, added))
    assert plain["output_ids"] == routed["output_ids"]


def test_model_may_name_an_adapter(http, server, saved):
    server.load_lora_adapter("a", with_adapter(saved[0].model))
    ways = ({"model": "a"}, {"lora_path": "a"}, {"model": "tiny"})
    first, second, base = (http.post("/generate", request(6, {"seed": 1}, **way))["output_ids"] for way in ways)
    assert first == second != base


def test_both_salts_divide_the_prefix_cache(http):
    salts = [{}, {"cache_salt": "a"}, {"extra_key": "b"}, {"cache_salt": "a", "extra_key": "b"}]
    for is_cached in (False, True):
        for salt in salts:
            assert bool(http.post("/generate", request(1, **salt))["meta_info"]["cached_tokens"]) == is_cached
    replies = http.post("/generate", request(1, input_ids=[PROMPT] * 2, extra_key=["b", "c"]))
    assert [bool(reply["meta_info"]["cached_tokens"]) for reply in replies] == [True, False]


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_from_texts_to_ids_and_back(http, prefix):
    texts = ["the cat", "", "日本, sat"]
    ids = [TOKENIZER.encode(text, add_special_tokens=False) for text in texts]
    reply = http.post(f"{prefix}/tokenize", {"prompt": texts, "add_special_tokens": False, "model": "default"})
    assert (reply["tokens"], reply["count"]) == (ids, [*map(len, ids)])
    assert http.post(f"{prefix}/tokenize", {"prompt": texts[0]})["tokens"] == TOKENIZER.encode(texts[0])
    for fields, opens in (({}, True), ({"add_generation_prompt": False}, False)):
        expected = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=opens, return_dict=False)
        assert http.post(f"{prefix}/tokenize", {"messages": CHAT, **fields})["tokens"] == expected

    assert http.post(f"{prefix}/detokenize", {"tokens": ids}) == {"text": texts}
    assert http.post(f"{prefix}/detokenize", {"tokens": []}) == {"text": ""}
    for fields, text in (({}, "the cat"), ({"skip_special_tokens": False}, f"the cat{TOKENIZER.eos_token}")):
        assert http.post(f"{prefix}/detokenize", {"tokens": [*ids[0], EOS], **fields}) == {"text": text}
    assert "at most" in http.refusal(f"{prefix}/detokenize", {"tokens": [10**6]})


def test_the_probabilities_of_labels(http, server, saved):
    def logprobs(ids, labels):
        return reference_logits(saved[0].model, ids, [0])[0].log_softmax(-1)[labels]

    items, labels, state = [" cat", " dog sat"], [9, 5, 7], server.state_dict()
    prompts = [TOKENIZER.encode("the" + item) for item in items]
    reply = http.post("/v1/score", {"query": "the", "items": items, "label_token_ids": labels})
    expected = torch.stack([logprobs(ids, labels) for ids in prompts])
    torch.testing.assert_close(torch.tensor(reply["scores"]).log(), expected, atol=1e-4, rtol=0)
    assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("scoring", sum(map(len, prompts)))

    options = {"item_first": True, "apply_softmax": True, "temperature": 0.5, "return_token_logprobs": True}
    reply = http.post("/v1/score", {"query": [3], "items": [[4], [6, 8]], "label_token_ids": [[5, 2], [7]], **options})
    expected = logprobs([4, 3], [5, 2])
    assert reply["token_logprobs"][0] == pytest.approx(expected.tolist(), abs=1e-4)
    assert reply["scores"] == [pytest.approx((expected / 0.5).softmax(-1).tolist(), abs=1e-4), [1]]
    assert server.state_dict() == state
    assert "label_token_ids is needed" in http.refusal("/v1/score", {"query": "the", "items": items})


def test_odd_values(http):
    score = {"query": "the", "items": ["a"], "label_token_ids": [5]}
    assert_survives_odd_values(http, "/v1/score", score, score)
    assert_survives_odd_values(http, "/detokenize", {"tokens": [5]}, ["tokens", "skip_special_tokens"])
    assert_survives_odd_values(http, "/tokenize", {"prompt": "a"}, ["prompt", "add_special_tokens", "tool_choice"])
    names = ["cache_salt", "extra_key", "model", "routed_experts_start_len", "selector"]
    assert_survives_odd_values(http, "/generate", request(1), names)
