"""vLLM's pause, sleep and information, and prime-rl's update from a folder."""

import shutil
from pathlib import Path

import pytest
from plain_http import PROMPT, Http, assert_logprobs, request
from safetensors.torch import load_file, save_file
from serving import until

from rollout import __version__


@pytest.fixture
def http(server):
    return Http(server.url)


def state(http):
    return http.get("/is_paused")["is_paused"], http.get("/is_sleeping")["is_sleeping"]


def cached(http):
    return http.post("/generate", request())["meta_info"]["cached_tokens"]


@pytest.mark.parametrize(
    ("query", "load", "reason", "retractions"),
    [
        ("", (0, 0), "abort", 0),
        ("mode=wait", (0, 0), "length", 0),
        ("mode=keep", (0, 1), "length", 1),
        ("mode=keep&clear_cache=false", (1, 0), "length", 0),
    ],
)
def test_pause(http, saved, query, load, reason, retractions):
    running = http.start_slow(50)
    assert http.post(f"/pause?{query}") == {"status": "paused"}
    assert (state(http), http.load()) == ((True, True), load)
    assert (http.get("/stats")["pages"]["cached"] == 0) or "clear_cache=false" in query
    later = http.later("/generate", request())
    until(lambda: http.load() == (load[0], load[1] + 1))
    assert http.post("/resume") == {"status": "resumed"}
    assert state(http) == (False, False)
    meta = running.result().json()["meta_info"]
    assert (meta["finish_reason"]["type"], meta["num_retractions"]) == (reason, retractions)
    for call in (running, later):
        assert_logprobs(saved[0].model, PROMPT, call.result().json())


def test_the_prefix_cache(http):
    cached(http)
    for query in ("/pause?clear_cache=false", "/sleep?level=0"):
        http.post(query)
        http.post("/wake_up?tags=scheduling")
        assert cached(http) == 32
    for path in ("/reset_prefix_cache", "/reset_encoder_cache"):
        assert http.post(path) == {"success": True}
        assert cached(http) == 0


def test_sleep_keeps_a_request_and_wakes_in_stages(http, saved):
    running = http.start_slow(50)
    assert http.post("/sleep?mode=keep") == {"status": "sleeping", "level": 1}
    assert set(http.get("/stats")["bytes"].values()) == {0}
    assert http.post("/wake_up?tags=weights") == {"status": "sleeping", "tags": ["weights"]}
    assert state(http) == (True, True)
    assert "released" in http.refusal("/generate", request())
    assert http.post("/wake_up?tags=kv_cache")["status"] == "awake"
    assert state(http) == (False, False)
    assert_logprobs(saved[0].model, PROMPT, running.result().json())
    assert len(running.result().json()["output_ids"]) == 50


def test_after_level_2_only_new_weights_are_served(http, saved):
    http.post("/sleep?level=2")
    assert http.post("/wake_up") == {"status": "awake", "tags": None}
    assert "discarded" in http.refusal("/generate", request())
    http.post("/update_weights", {"model_path": saved[1].folder})
    http.assert_serves(saved[1].model)


def test_a_refused_call_changes_nothing(http):
    for path, sent, words in [
        ("/pause?mode=later", None, "mode"),
        ("/pause?wait_for_inflight_requests=true", None, "wait_for_inflight_requests"),
        ("/pause", {"mode": "keep"}, "in the query"),
        ("/sleep?level=3", None, "level"),
        ("/sleep", {"level": 2}, "in the query"),
        ("/wake_up?tags=weight", None, "tags"),
        ("/reset_prefix_cache?reset_running_requests=true", None, "reset_running_requests is not supported"),
        ("/update_weights", {"update_info": {"names": []}}, "update_info is not supported"),
        ("/update_weights", {"weight_dir": None}, "weight_dir"),
        ("/update_weights", {"weight_dir": "a", "model_path": "a"}, "either model_path or weight_dir"),
        ("/update_weights", {}, "model_path"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "/init_weight_transfer_engine is not supported"),
        ("/v1/chat/completions/render", {}, "/v1/chat/completions/render is not supported"),
    ]:
        assert words in http.refusal(path, sent), path
    assert http.get("/health") == {"state": "ready"}


def test_a_folder_of_weights_alone_in_mid_sample(http, saved, tmp_path):
    """As prime-rl publishes and applies it."""
    update, file = {"weight_dir": str(tmp_path)}, Path(saved[1].folder, "model.safetensors")
    assert "is not a folder with safetensors files" in http.refusal("/update_weights", update)
    save_file({name: tensor for name, tensor in load_file(file).items() if "norm" not in name}, tmp_path / file.name)
    assert "norm.weight" in http.refusal("/update_weights", update)
    http.assert_serves(saved[0].model)

    shutil.copy(file, tmp_path)
    (tmp_path / "STABLE").touch()
    running = http.start_slow(50)
    http.post("/pause?mode=keep&clear_cache=false")
    assert http.post("/update_weights", update)["version"] == 1
    http.post("/resume")
    assert [span["version"] for span in running.result().json()["meta_info"]["weight_versions"]] == ["0", "1"]
    http.assert_serves(saved[1].model)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["STABLE", file.name]


def test_information(http):
    assert http.get("/version")["version"].endswith(f"+rollout.{__version__}")
    assert "vllm_config" not in http.get("/server_info")
    config = http.get("/server_info?config_format=json")["vllm_config"]
    assert (config["model_config"]["max_model_len"], config["weight_transfer_config"]) == (512, None)
