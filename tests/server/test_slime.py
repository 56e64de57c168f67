"""The calls of slime: generation through the real sglang-router, and everything else straight to the server."""

import asyncio
from types import SimpleNamespace

import pytest
import router
from plain_http import PROMPT, Http, assert_logprobs, events, request, slow
from quantized_files import awq_model, save_awq
from serving import until
from torch_sender import TorchSender

from rollout.server.routes.weight_checks import PostProcess, post_process_weights

SAMPLING = {"top_k": -1, "stop": None, "no_stop_trim": True, "spaces_between_special_tokens": False}


@pytest.fixture(scope="module")
def front(shared_server, tmp_path_factory):
    with router.started(tmp_path_factory.mktemp("router")) as front:
        assert router.register(front, shared_server.url)["model_id"] == "tiny"
        yield front


@pytest.fixture
def http(server):
    return Http(server.url)


def check(http, action):
    assert http.post("/weights_checker", {"action": action})["success"]


def test_generation_through_the_router(front, http, saved):
    reply = front.post("/generate", request(sampling={**SAMPLING, "temperature": 0.5}))
    assert_logprobs(saved[0].model, PROMPT, reply, 0.5)
    streamed = events(front.send("POST", "/generate", request(stream=True)).content)[-1]
    assert_logprobs(saved[0].model, PROMPT, streamed)
    assert "no adapter 'a'" in front.refusal("/generate", request(lora_path="a"))
    metrics = front.send("GET", "/engine_metrics").text
    assert f'rollout_weight_version{{worker_addr="{http.url}"}} 0' in metrics


def test_a_partial_rollout_is_aborted_at_each_worker(front, http, saved):
    call = front.later("/generate", slow())
    until(lambda: http.get("/stats")["pages"]["held"] > 3)
    http.post("/pause_generation", {"mode": "in_place"})
    assert front.get("/get_loads")["workers"] == [
        {"worker": http.url, "load": 16 * http.get("/stats")["pages"]["held"]}
    ]
    for worker in front.get("/workers")["workers"]:
        Http(worker["url"]).post("/abort_request", {"abort_all": True})
    reply = call.result().json()
    assert (reply["meta_info"]["finish_reason"]["type"], http.load()) == ("abort", (0, 0))
    assert_logprobs(saved[0].model, PROMPT, reply)


def test_a_checked_first_update_and_a_step(front, http, saved):
    sender = TorchSender(http.url)

    def update(tensors, version):
        http.post("/pause_generation", {})
        http.get("/flush_cache")
        http.post("/post_process_weights", {"restore_weights_before_load": True})
        sender.broadcast(tensors, flush_cache=False, weight_version=version)
        http.post("/post_process_weights", {"post_process_quantization": True})
        http.post("/continue_generation", {})

    *most, (last, tensor) = saved[0].model.state_dict().items()
    check(http, "snapshot")
    check(http, "reset_tensors")
    assert "discarded" in front.refusal("/generate", request())
    with sender.group():
        update(dict(most), "1")
        assert f"{last} must still be written" in http.refusal("/weights_checker", {"action": "compare"})
        update({last: tensor}, "1")
        check(http, "compare")
        update(saved[1].model.state_dict(), "2")
    assert "differ" in http.refusal("/weights_checker", {"action": "compare"})
    reply = front.post("/generate", request())
    assert_logprobs(saved[1].model, PROMPT, reply)
    assert reply["meta_info"]["weight_version"] == "2"


def test_what_the_server_cannot_do_is_refused_by_name(http):
    assert "--update-weight-mode full" in http.refusal("/pull_weights", {"target_version": 1})
    for path in ("/start_profile", "/stop_profile"):
        assert f"{path} is not supported" in http.refusal(path, {})
    assert "action" in http.refusal("/weights_checker", {"action": "checksum"})


def test_packed_updates_are_refused_before_they_begin(tmp_path):
    save_awq(awq_model(), tmp_path)
    service = SimpleNamespace(settings=SimpleNamespace(model_path=str(tmp_path), engine_options={}))
    with pytest.raises(ValueError, match="updates cannot come packed by awq"):
        asyncio.run(post_process_weights(PostProcess(restore_weights_before_load=True), service))
