"""/generate, called as SGLang's clients call it."""

import base64
import json

import numpy as np
import pytest
import torch
from plain_http import PROMPT, Http, assert_logprobs, events, request, slow
from serving import until
from support import random_prompts, reference_logits
from tiny_tokenizers import EOS, byte_level, ids_of

TOKENIZER = byte_level()
SLIME = {
    "temperature": 0.8,
    "top_p": 1.0,
    "top_k": -1,
    "max_new_tokens": 12,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@pytest.fixture
def http(server):
    return Http(server.url)


@pytest.fixture
def model(saved):
    return saved[0].model


def saying(text, **sampling):
    sampling = {**sampling, "custom_params": {"ids": ids_of(TOKENIZER, text)}}
    return {"input_ids": PROMPT, "sampling_params": sampling, "custom_logit_processor": "dictate"}


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_text_and_ids_give_the_same_reply(http, method):
    sampling, ids = {"max_new_tokens": 5, "ignore_eos": True, "sampling_seed": 3}, TOKENIZER.encode("the cat")
    by_text, by_ids = (
        http.send(method, "/generate", {**prompt, "sampling_params": sampling, "rid": "mine"}).json()
        for prompt in ({"text": "the cat"}, {"input_ids": ids})
    )
    assert by_text["output_ids"] == by_ids["output_ids"]
    assert by_text["text"] == by_ids["text"] == TOKENIZER.decode(by_ids["output_ids"], skip_special_tokens=True)
    assert 0 < by_text["meta_info"].pop("e2e_latency") < 60
    assert by_text["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 5},
        "prompt_tokens": len(ids),
        "completion_tokens": 5,
        "cached_tokens": 0,
        "num_retractions": 0,
        "weight_version": "0",
        "weight_versions": [{"version": "0", "start": 0, "end": 5}],
    }


def test_a_batch_is_a_flat_list_whose_samples_can_be_replayed(http, model):
    prompts = random_prompts(5, 20)
    sampling = [{"n": 3, "max_new_tokens": 4 + i, "ignore_eos": True, "sampling_seed": 7} for i in range(2)]
    replies = http.post("/generate", {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True})
    assert [len(reply["output_ids"]) for reply in replies] == [4, 4, 4, 5, 5, 5]
    assert len({reply["meta_info"]["id"] for reply in replies}) == 6
    for index, reply in enumerate(replies):
        assert_logprobs(model, prompts[index // 3], reply)
    third = request(5, {"sampling_seed": (7 + 2 * 0x9E3779B97F4A7C15) % 2**64}, input_ids=prompts[1])
    assert http.post("/generate", third)["output_ids"] == replies[5]["output_ids"]

    replies = http.post("/generate", {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 1}, "rid": "r"})
    assert [reply["meta_info"]["id"] for reply in replies] == ["r_0", "r_1"]


@pytest.mark.parametrize("start", [0, 33])
def test_every_logprob_field(http, model, start):
    http.post("/generate", request())  # a cached prefix must not shorten what is scored
    fields = {"logprob_start_len": start, "top_logprobs_num": 3, "token_ids_logprob": [9, 4]}
    reply = http.post("/generate", request(4, {"temperature": 0.5}, **fields, return_text_in_logprobs=True))
    meta, drawn = reply["meta_info"], reply["output_ids"]
    sides = {
        "input": (reference_logits(model, PROMPT[: start + 1], PROMPT[start + 1 :]), PROMPT[start + 1 :]),
        "output": (reference_logits(model, PROMPT, drawn) / 0.5, drawn),
    }
    assert meta["input_token_logprobs"].pop(0) == [None, PROMPT[start], TOKENIZER.decode(PROMPT[start])]
    assert meta["input_top_logprobs"].pop(0) is meta["input_token_ids_logprobs"].pop(0) is None
    for side, (logits, tokens) in sides.items():
        columns = (meta[f"{side}_{name}_logprobs"] for name in ("token", "top", "token_ids"))
        for row, token, own, top, chosen in zip(logits.log_softmax(-1), tokens, *columns, strict=True):
            ids = [token, *row.topk(3).indices.tolist(), 9, 4]
            expected = [[pytest.approx(row[i].item(), abs=2e-4), i, TOKENIZER.decode(i)] for i in ids]
            assert [own, *top, *chosen] == expected


def test_scoring_draws_nothing_and_an_impossible_token_stays_json(http):
    meta = http.post("/generate", request(0, logprob_start_len=38))["meta_info"]
    assert ([triple[1] for triple in meta["input_token_logprobs"]], meta["output_token_logprobs"]) == (PROMPT[38:], [])
    ruled_out = http.send("POST", "/generate", {**saying("a"), "return_logprob": True, "token_ids_logprob": [9]})
    meta = json.loads(ruled_out.text, parse_constant=pytest.fail)["meta_info"]
    assert meta["output_token_ids_logprobs"][0] == [[torch.finfo(torch.float32).min, 9, None]]


@pytest.mark.parametrize("incremental", [None, True])
def test_the_streams_of_a_batch_interleave(http, incremental):
    body = slow(8, input_ids=random_prompts(5, 9), incremental=incremental, coalesce=False)
    body["sampling_params"].update(n=2, sampling_seed=1)
    wholes, response = http.post("/generate", body), http.send("POST", "/generate", {**body, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    chunks = events(response.content)
    assert [chunk["index"] for chunk in chunks] != sorted(chunk["index"] for chunk in chunks)
    for index, whole in enumerate(wholes):
        text, ids, own = "", [], [chunk for chunk in chunks if chunk["index"] == index]
        for chunk in own:
            meta = chunk["meta_info"]
            text, ids = (text, ids) if incremental else ("", [])
            text, ids = text + chunk["text"], ids + chunk["output_ids"]
            assert whole["text"].startswith(text)
            assert [triple[1] for triple in meta["output_token_logprobs"]] == chunk["output_ids"]
            assert meta["output_token_logprobs_length"] == meta["completion_tokens"] == len(ids)  # slime needs it
            assert (meta["finish_reason"] is None) == (chunk is not own[-1])
        assert (text, ids) == (whole["text"], whole["output_ids"])


def test_a_stream_that_fails_ends_with_one_error(http):
    body = request(sampling={"logit_bias": dict.fromkeys(range(320), float("-inf"))}, stream=True)
    response = http.send("POST", "/generate", data=json.dumps(body))
    [event] = events(response.content)
    assert response.status_code == 200
    assert "no valid distribution" in event["error"].pop("message")
    assert event == {"error": {"type": "sample_error", "code": 422, "param": None, "retryable": False}}


def test_slime(http, model):
    reply = http.post("/generate", {"input_ids": PROMPT, "sampling_params": SLIME, "return_logprob": True})
    assert_logprobs(model, PROMPT, reply, 0.8)
    for stop, text, matched in ((None, "the cat sat</s>", EOS), ([" cat"], "the cat", " cat")):
        reply = http.post("/generate", saying("the cat sat", **{**SLIME, "stop": stop}))
        assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": matched})


@pytest.mark.parametrize("stream", [False, True])
def test_slime_replays_top_p(http, model, stream):
    sampling = {**SLIME, "top_p": 0.7, "sampling_seed": 0, "custom_params": {"return_top_p_token_ids": True}}
    response = http.send("POST", "/generate", request(12, sampling, stream=stream))
    reply = events(response.content)[-1] if stream else response.json()
    meta = reply["meta_info"]
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{key}"]), "<i4") for key in ("ids", "offsets"))
    assert (len(offsets), offsets[0], offsets[-1]) == (13, 0, len(ids))
    for place, row in enumerate((reference_logits(model, PROMPT, reply["output_ids"]) / 0.8).softmax(-1)):
        ranked = row.sort(descending=True)
        kept = ranked.indices[ranked.values.cumsum(0) - ranked.values < 0.7].tolist()
        assert sorted(ids[offsets[place] : offsets[place + 1]]) == sorted(kept)
        logprob, token, _ = meta["output_token_logprobs"][place]
        assert logprob == pytest.approx(torch.log(row[token] / row[kept].sum()).item(), abs=1e-4)


def test_areal_goes_on_after_an_interruption(http, saved):
    sampling = {
        "top_p": 1.0,
        "top_k": int(1e8),
        "max_new_tokens": 400,
        "temperature": 1.0,
        "stop_token_ids": [EOS],
        "ignore_eos": True,
        "skip_special_tokens": True,
        "frequency_penalty": 0.0,
    }
    body = {"image_data": [], "sampling_params": sampling, "return_logprob": True, "stream": False}
    running = http.start_slow(**body)
    http.post("/pause_generation")
    first = running.result().json()
    assert first["meta_info"]["finish_reason"]["type"] == "abort"
    assert_logprobs(saved[0].model, PROMPT, first)

    prompt = PROMPT + first["output_ids"]
    rest = http.later("/generate", {**body, "input_ids": prompt, "sampling_params": {**sampling, "max_new_tokens": 5}})
    until(lambda: http.load() == (0, 1))
    http.post("/update_weights_from_disk", {"model_path": saved[1].folder, "abort_all_request": True})
    http.post("/continue_generation")
    assert_logprobs(saved[1].model, prompt, rest.result().json())


def test_llama_factory(http):
    assert http.get("/v1/models")["data"][0]["id"] == "tiny"
    sampling = {
        "temperature": 0.95,
        "top_p": 0.7,
        "top_k": 50,
        "stop": None,
        "stop_token_ids": [EOS],
        "max_new_tokens": 64,
        "repetition_penalty": 1.0,
        "skip_special_tokens": True,
        "seed": 1,
    }
    body = {**saying("the cat 日本\u2028🙂", **sampling), "stream": True}
    lines = [line.decode() for line in http.send("POST", "/generate", body, stream=True).iter_lines() if line]
    assert lines.pop() == "data: [DONE]"
    text = ""
    for line in lines:
        text += json.loads(line.removeprefix("data:"))["text"][len(text) :]
    assert text == "the cat 日本\u2028🙂"


def test_what_clients_send_for_nothing_is_accepted(http, model):
    fields = http.get("/openapi.json")["components"]["schemas"]["Generate"]["properties"]
    unused = {"image_data": [None], "lora_path": None, "return_routed_experts": False, "priority": 1}
    assert_logprobs(model, PROMPT, http.post("/generate", {**dict.fromkeys(fields), **unused, **request()}))
    http.post("/generate", request(return_logprob=False, logprob_start_len=0))
    with_mark = b"\xef\xbb\xbf" + json.dumps(request()).encode()
    as_curl_does = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.send("POST", "/generate", data=with_mark, headers=as_curl_does).ok


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({f"{kind}_data": "x"}, f"reads no {kind}") for kind in ("audio", "video")),
        ({"session_params": "x"}, "session_params is not supported"),
        *(({key: ["x"]}, "there is no adapter 'x'") for key in ("lora_path", "lora_request")),
        ({"lora_path": "x", "lora_request": ["y"]}, "the same option"),
        ({"image_data": "x"}, "this engine reads no images"),
        ({"return_routed_experts": True}, "needs a model with experts"),
        *(({key: True}, f"{key} is not supported") for key in ("return_hidden_states", "return_something_new")),
        *(({key: 0}, f"{key} belongs in sampling_params") for key in ("temperature", "seed", "sampling_seed")),
        ({"sampling_params": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"sampling_params": {"custom_params": {"return_top_p_log_probs": True}}}, "return_top_p_log_probs is not"),
        ({"sampling_params": {"max_tokens": 5}}, "unknown sampling option 'max_tokens'"),
        ({"sampling_params": {"max_new_tokens": 500}}, "exceed the context length"),
        ({"input_ids": [[1], [2]], "sampling_params": [{"n": 1}, {"n": 2}]}, "n must be the same"),
        ({"input_ids": []}, "the prompt is empty"),
        ({"text": "both"}, "either text or input_ids"),
        ({"logprob_start_len": 41}, "logprob_start_len must be at most 40"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused_by_name(shared_server, fields, message, stream):
    assert message in Http(shared_server.url).refusal("/generate", request(**fields, stream=stream))


@pytest.mark.parametrize(
    ("method", "path", "data", "status", "message"),
    [
        ("POST", "/generate", '{"text": 5}', 400, "must be a string"),
        ("POST", "/generate", '{"text": "a", "sampling_params": {"%s": 1}}' % ("k" * 10**5), 400, "unknown sampling"),
        ("POST", "/generate", "[]", 400, "body: Input should be"),
        ("POST", "/generate", "", 400, "body: Field required"),
        ("POST", "/generate", '{"text": ', 400, "not JSON"),
        ("POST", "/generate", '{"text": "a"}'.encode("utf-16"), 400, "not JSON in UTF-8"),
        ("POST", "/update_weights_from_disk", "{}", 400, "model_path: Field required"),
        ("POST", "/flush_cache?timeout=soon", "", 400, "timeout: Input should be"),
        ("GET", "/generate", "", 405, "Method Not Allowed"),
        ("POST", "/nothing", "{}", 404, "Not Found"),
    ],
    ids=range(10),
)
def test_an_error_has_each_shape_that_clients_read(shared_server, method, path, data, status, message):
    response = Http(shared_server.url).send(method, path, data=data)
    body = response.json()
    assert (response.status_code, body["code"], body["object"], body["success"]) == (status, status, "error", False)
    assert message in body["message"]
    assert body["error"] == {**{key: body[key] for key in ("message", "type", "param", "code")}, "retryable": False}
    assert len(response.content) < 5000
