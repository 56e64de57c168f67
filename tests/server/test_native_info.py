"""Descriptions, load, health and metrics."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from plain_http import Http, request
from prometheus_client.parser import text_string_to_metric_families
from serving import until

import rollout
from rollout.scheduler.scheduler import Counters


@pytest.fixture
def http(server):
    return Http(server.url)


def scrape(http):
    families = text_string_to_metric_families(http.send("GET", "/metrics").text)
    samples = [sample for family in families for sample in family.samples if "le" not in sample.labels]
    return {
        ".".join(filter(None, [sample.name.removeprefix("rollout_"), sample.labels.get("call")])): (
            sample.labels if sample.name.endswith("_info") else sample.value
        )
        for sample in samples
    }


def test_the_old_and_new_descriptions(http, saved):
    folder = saved[0].folder
    model = {
        "model_path": folder,
        "tokenizer_path": folder,
        "served_model_name": "tiny",
        "is_generation": True,
        "weight_version": "0",
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "preferred_sampling_params": None,
        "has_image_understanding": False,
        "has_audio_understanding": False,
    }
    assert http.get("/get_model_info") == http.get("/model_info") == model
    launch = {
        "model_path": folder,
        "host": "127.0.0.1",
        "port": int(http.url.rpartition(":")[2]),
        "dtype": "auto",
        "tp_size": 1,
        "context_length": 512,
        "max_req_input_len": 511,
        "max_running_requests": 64,
        "chunked_prefill_size": 256,
        "enable_memory_saver": False,
        "enable_return_routed_experts": False,
        "version": rollout.__version__,
        "max_total_num_tokens": http.get("/stats")["max_total_tokens"],
    }
    for path in ("/server_info", "/get_server_info", "/get_server_args"):
        info = http.get(path)
        assert {name: info[name] for name in launch} == launch
        assert info["internal_states"][0]["state"] == "ready"


@pytest.mark.parametrize(
    ("path", "body", "state"),
    [
        ("/continue_generation", None, "ready"),
        ("/pause_generation", None, "paused"),
        ("/release_memory_occupation", {"tags": ["kv_cache"]}, "released"),
        ("/release_memory_occupation", {"tags": ["weights"]}, "released"),
        ("/release_memory_occupation", {"keep_weights": False}, "weights discarded"),
    ],
)
def test_health_names_the_state_and_only_a_ready_engine_computes(http, path, body, state):
    http.post(path, body)
    before, seeds = http.get("/stats")["generated_tokens"], http.get("/state_dict")
    assert http.get("/health") == http.get("/health_generate") == {"state": state}
    assert http.get("/stats")["generated_tokens"] - before == (state == "ready")
    assert (http.get("/state_dict"), http.load()) == (seeds, (0, 0))
    assert scrape(http)["engine_info"]["state"] == state


def test_health_checks_and_control_calls_do_not_trip_each_other(http, saved):
    done = threading.Event()

    def watch():
        slowest = 0
        while not done.is_set():
            start = time.monotonic()
            http.get("/health_generate")
            slowest = max(slowest, time.monotonic() - start)
        return slowest

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch) for _ in range(3)]
        try:
            for _ in range(15):
                for path in ("flush_cache", "release_memory_occupation", "resume_memory_occupation"):
                    http.post(f"/{path}")
                http.post("/pause_generation", {"mode": "retract"})
                until(lambda: http.load() == (0, 0), 10)  # a probe that the pause overtook is withdrawn
                http.post("/continue_generation")
        finally:
            done.set()
    assert max(watcher.result() for watcher in watchers) < 10
    http.assert_serves(saved[0].model)


def test_metrics_count_what_happened(http, saved):
    before = scrape(http)
    for _ in range(2):
        http.post("/generate", request(5))
    cached = until(lambda: scrape(http)["kv_cached_tokens"])  # the last step may hold its pages for a moment
    http.post("/update_weights_from_disk", {"model_path": saved[1].folder, "weight_version": 9})
    http.refusal("/update_weights_from_disk", {"model_path": "/nowhere"})
    http.post("/release_memory_occupation")
    after = scrape(http)
    growth = {
        "generated_tokens_total": 10,
        "prefilled_tokens_total": 48,
        "cached_tokens_total": 32,
        "preemptions_total": 0,
        "sync_seconds_count.disk": 1,
        "handover_seconds_count.release": 1,
        "handover_seconds_count.resume": 0,
    }
    assert {name: after[name] - before[name] for name in growth} == growth
    assert 0 < after["sync_seconds_sum.disk"] - before["sync_seconds_sum.disk"] < 60
    assert (cached, after["kv_cached_tokens"], after["kv_bytes"], after["weight_version"]) == (32, 0, 0, 9)
    hits, misses = after["cached_tokens_total"], after["prefilled_tokens_total"]
    assert after["cache_hit_ratio"] == pytest.approx(hits / (hits + misses))


def test_each_of_the_schedulers_counters_is_a_metric(http):
    http.post("/generate", request(5))
    metrics, stats, names = scrape(http), http.get("/stats"), vars(Counters())
    assert {name: metrics[f"{name}_total"] for name in names} == {name: stats[name] for name in names}


def test_metrics_and_loads_show_what_runs(http):
    http.start_slow()
    http.post("/pause_generation", {"mode": "in_place"})
    http.later("/generate", request(sampling={"n": 3}))
    until(lambda: http.load() == (1, 3))
    metrics, [load], stats = scrape(http), http.get("/v1/loads")["loads"], http.get("/stats")
    assert (metrics["running_samples"], metrics["waiting_samples"], load["num_total_reqs"]) == (1, 3, 4)
    assert metrics["kv_held_tokens"] == load["num_used_tokens"] == 16 * stats["pages"]["held"] >= 48
    assert metrics["kv_usage_ratio"] == load["token_usage"] == load["num_used_tokens"] / stats["max_total_tokens"]


def test_the_rate_of_tokens(http):
    start = time.monotonic()
    scrape(http)
    http.post("/generate", request(30))
    time.sleep(1)
    rate = scrape(http)["tokens_per_second"]
    assert 30 / (time.monotonic() - start) <= rate <= 30
    time.sleep(1)
    assert scrape(http)["tokens_per_second"] == 0
