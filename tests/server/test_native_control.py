"""Abort, pause, flush, memory and updates over plain HTTP. Each change of state ends in a comparison of logprobs."""

import time

import pytest
from plain_http import PROMPT, Http, assert_logprobs, events, request, slow
from serving import until
from support import reference_logprobs


@pytest.fixture
def http(server):
    return Http(server.url)


def ending(reply):
    return reply["meta_info"]["finish_reason"]["type"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_is_a_reply_with_the_tokens_so_far(http, saved, stream):
    running, other = http.start_slow(rid="mine", stream=stream), http.later("/generate", slow(rid="other"))
    until(lambda: http.load() == (2, 0))
    assert "still running" in http.refusal("/generate", request(rid="mine"))
    http.post("/abort_request", {"rid": ""})
    assert http.load() == (2, 0)
    assert http.send("POST", "/abort_request", {"rid": "mine"}).content == b""
    reply = events(running.result().content)[-1] if stream else running.result().json()
    assert reply["meta_info"]["finish_reason"].keys() == {"type", "message", "status_code", "err_type"}
    assert (ending(reply), http.load()) == ("abort", (1, 0))
    assert_logprobs(saved[0].model, PROMPT, reply)
    http.post("/abort_request", {"abort_all": True})
    assert (ending(other.result().json()), http.load()) == ("abort", (0, 0))


def test_a_request_is_aborted_in_the_queue_or_before_it_arrives(http):
    http.post("/pause_generation", {})
    queued = http.later("/generate", request(rid="queued"))
    until(lambda: http.load() == (0, 1))
    for rid in ("queued", "late"):
        http.post("/abort_request", {"rid": rid})
    for reply in (queued.result().json(), http.post("/generate", request(rid="late"))):
        assert (ending(reply), reply["output_ids"], reply["meta_info"]["output_token_logprobs"]) == ("abort", [], [])
    http.post("/continue_generation", {})
    assert [ending(http.post("/generate", request(rid=rid))) for rid in ("queued", "late")] == ["length"] * 2


@pytest.mark.parametrize(
    ("mode", "load", "flush"), [("abort", (0, 1), 200), ("retract", (0, 2), 200), ("in_place", (1, 1), 400)]
)
def test_pause_modes(http, saved, mode, load, flush):
    running = http.start_slow(80)
    assert http.post("/pause_generation", {"mode": mode})["status"] == "ok"
    steps, new = http.get("/stats")["steps"], http.later("/generate", request())
    until(lambda: http.load() == load)
    assert http.send("GET", "/flush_cache").status_code == flush
    assert http.get("/stats")["steps"] == steps
    assert http.post("/continue_generation", {})["status"] == "ok"
    reply = running.result().json()
    assert ending(reply) == ("abort" if mode == "abort" else "length")
    assert reply["meta_info"]["num_retractions"] == (mode == "retract")
    for each in (reply, new.result().json()):
        assert_logprobs(saved[0].model, PROMPT, each)


def test_a_flush_is_refused_while_busy_or_waits(http):
    running = http.start_slow()
    assert "requests are running" in http.refusal("/flush_cache", None)
    patient, start = http.later("/flush_cache?timeout=50"), time.monotonic()
    http.refusal("/flush_cache?timeout=0.3", None)
    assert time.monotonic() - start >= 0.3
    assert not patient.done()
    http.post("/abort_request", {"abort_all": True})
    assert (patient.result().json()["success"], running.result().ok) == (True, True)
    assert [http.post("/generate", request())["meta_info"]["cached_tokens"] for _ in range(2)] == [0, 32]


def test_a_colocated_step_of_slime(http, saved):
    running = http.start_slow()
    assert "is generating" in http.refusal("/release_memory_occupation", {})
    http.post("/abort_request", {"abort_all": True})
    assert running.result().ok
    http.get("/flush_cache")
    for _ in range(2):
        assert http.send("POST", "/release_memory_occupation", {}).text == "null"
    assert not any(http.get("/stats")["bytes"].values())
    assert "released" in http.refusal("/generate", request())
    assert http.send("POST", "/resume_memory_occupation", {"tags": ["weights"]}).text == "null"
    http.post("/update_weights_from_disk", {"model_path": saved[1].folder, "load_format": None, "weight_version": "1"})
    assert "released (cuda_graph, kv_cache)" in http.refusal("/generate", request())
    http.post("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    http.assert_serves(saved[1].model)


@pytest.mark.parametrize("body", [None, {"tags": None}, {"tags": []}])
def test_no_tags_are_all_tags_and_the_weights_survive(http, saved, body):
    http.post("/release_memory_occupation", body)
    assert http.get("/stats")["released"] == ["cuda_graph", "kv_cache", "weights"]
    http.post("/resume_memory_occupation", body)
    http.assert_serves(saved[0].model)


def test_retracted_requests_outlast_a_release_and_an_update(http, saved):
    running = http.start_slow(80)
    http.post("/pause_generation", {"mode": "retract"})
    http.post("/release_memory_occupation")
    update = http.post("/update_weights_from_disk", {"model_path": saved[1].folder, "weight_version": "new"})
    assert update["num_paused_requests"] == 1
    http.post("/resume_memory_occupation")
    http.post("/continue_generation")
    meta = running.result().json()["meta_info"]
    assert [span["version"] for span in meta["weight_versions"]] == ["0", meta["weight_version"]] == ["0", "new"]
    logprobs, ids, _ = zip(*meta["output_token_logprobs"], strict=True)
    for span, (model, _) in zip(meta["weight_versions"], saved, strict=True):
        part = slice(span["start"], span["end"])
        assert logprobs[part] == pytest.approx(reference_logprobs(model, PROMPT, list(ids))[part].tolist(), abs=1e-4)


@pytest.mark.parametrize(("path", "abort"), [("/update_weights", False), ("/update_weights_from_disk", True)])
def test_an_update_waits_or_aborts_and_leaves_no_stale_prefix(http, saved, path, abort):
    running = http.start_slow(80)
    update = http.post(path, {"model_path": saved[1].folder, "abort_all_requests": abort, "flush_cache": False})
    assert (update["success"], update["num_paused_requests"]) == (True, 0)
    assert ending(running.result().json()) == ("abort" if abort else "length")
    assert_logprobs(saved[0].model, PROMPT, running.result().json())
    http.assert_serves(saved[1].model)
    assert http.get("/get_model_info")["model_path"] == saved[1].folder
    rows = http.post("/get_weights_by_name", {"name": "lm_head.weight", "truncate_size": 2})
    assert rows == saved[1].model.lm_head.weight[:2].tolist()


def test_a_refused_update_changes_nothing(http, saved, tmp_path):
    for body in ({"model_path": str(tmp_path)}, {"model_path": saved[1].folder, "load_format": "pt"}):
        response = http.send("POST", "/update_weights_from_disk", body)
        assert (response.status_code, response.json()["success"]) == (400, False)
    assert http.get("/model_info")["model_path"] == saved[0].folder
    assert http.get("/get_weight_version") == {"weight_version": "0"}
    http.assert_serves(saved[0].model)


def test_a_new_version_aborts_by_default_and_shows_everywhere(http):
    running = http.start_slow()
    http.post("/update_weight_version", {"new_version": "v1", "abort_all_requests": False})
    assert http.load() == (1, 0)
    assert http.post("/update_weight_version", {"new_version": "v2"})["new_version"] == "v2"
    assert ending(running.result().json()) == "abort"
    places = [http.get(path) for path in ("/get_weight_version", "/weight_version", "/model_info", "/server_info")]
    assert {place["weight_version"] for place in (*places, http.post("/generate", request())["meta_info"])} == {"v2"}
