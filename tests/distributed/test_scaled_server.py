"""Servers whose ranks are real processes, on one machine and on two, against a single engine."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import serving
import torch
from support import assert_matches, random_prompts
from torch_sender import FORMS, RefusedError, TorchSender, own_port
from transport.served import NORM, own_torch_files

from rollout import RolloutEngine, StateError
from weight_sync import WeightSync
from weight_sync.deadline import spawn

PROMPTS = random_prompts(3, 40, 20, 9)
SAMPLING = {"n": 2, "max_new_tokens": 5, "seed": 1}


@contextmanager
def second_node(folder, address):
    command = [sys.executable, "-m", "rollout", "serve", folder, "--device", "cpu", "--tp-size", "2"]
    command += ["--nnodes", "2", "--node-rank", "1", "--dist-init-addr", address]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=Path(serving.TESTS).parent, env=environment) as node:
        try:
            yield node
        finally:
            node.terminate()


def launch(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return serving.launch(folder, patch, device="cpu", tp_size=2, **options)


@pytest.fixture(scope="module")
def replicas(saved):
    with launch(saved[0].folder, dp_size=2) as client:
        yield client


@pytest.fixture(scope="module")
def nodes(saved):
    """A client of node 0, and the process of node 1."""
    with (
        own_port() as port,
        second_node(saved[0].folder, address := f"127.0.0.1:{port}") as node,
        launch(saved[0].folder, nnodes=2, dist_init_addr=address) as client,
    ):
        yield client, node


@pytest.fixture(scope="module")
def assert_serves(saved):
    """That a server has checkpoint A (0) or B (1), on all its replicas, as a single engine would."""
    expected = []
    for model, folder in saved:
        with RolloutEngine(folder, device="cpu", max_running_requests=8) as engine:
            expected.append((model, engine.rollout(PROMPTS, **SAMPLING), engine.weights_checksum()))

    def check(client, which, version):
        model, single, checksum = expected[which]
        before, batch = client.stats()["replicas"], client.rollout(PROMPTS, **SAMPLING)
        assert all(new["steps"] > old["steps"] for old, new in zip(before, client.stats()["replicas"], strict=True))
        assert batch.completion_ids == single.completion_ids
        assert_matches(model, batch)
        assert {each for row in batch.weight_versions for each in row} == {version}
        assert client.weights_checksum() == checksum

    return check


@pytest.fixture(params=["replicas", "nodes"])
def scaled(request, saved, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    found = request.getfixturevalue(request.param)
    client = found if request.param == "replicas" else found[0]
    serving.reset(client, saved[0])
    return client


@pytest.fixture
def sender(scaled):
    return TorchSender(scaled.url, tp_size=2, dp_size=scaled.stats()["dp_size"])


@pytest.mark.parametrize("transport", ["ipc", "nccl", "disk"])
def test_our_own_transports(scaled, saved, assert_serves, transport):
    assert_serves(scaled, 0, version=0)
    if transport == "disk":
        scaled.update_weights_from_disk(saved[1].folder)
    else:
        with WeightSync(saved[1].model, scaled, transport) as sync:
            sync.push()
    assert_serves(scaled, 1, version=1)


def test_sglangs_group_has_a_member_for_each_rank(scaled, sender, saved, assert_serves):
    with sender.group():
        sender.broadcast(saved[1].model.state_dict())
        assert_serves(scaled, 1, version=1)
        with pytest.raises(RefusedError, match=NORM):
            sender.broadcast({NORM: torch.ones(65)})
        sender.broadcast(saved[0].model.state_dict(), flattened=True)
        assert_serves(scaled, 0, version=2)
        with pytest.raises(RuntimeError, match=r"[Cc]onnection|[Ss]ocket"):  # no rank keeps the trainer waiting
            sender.broadcast({NORM: torch.ones(64)}, abort_all_requests="perhaps")
    place = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "backend": "gloo"}
    with pytest.raises(RefusedError, match=f"has {sender.world_size - 1} ranks"):
        sender.post("init_weights_update_group", **place, world_size=sender.world_size - 1)


@pytest.mark.parametrize("form", FORMS)
def test_sglangs_tensors_come_once_for_each_rank(scaled, sender, saved, assert_serves, form):
    before = own_torch_files()
    sender.send_handles(saved[1].model.state_dict(), form)
    assert_serves(scaled, 1, version=1)
    assert own_torch_files() <= before


def test_release_and_resume(scaled, saved, assert_serves):
    assert scaled.release_memory_occupation() > sum(each.nbytes for each in saved[0].model.parameters())
    with pytest.raises(StateError, match="released"):
        scaled.rollout(PROMPTS)
    scaled.resume_memory_occupation()
    assert_serves(scaled, 0, version=0)
    scaled.release_memory_occupation(keep_weights=False)
    with WeightSync(saved[1].model, scaled) as sync:
        sync.push()
    scaled.resume_memory_occupation()
    assert_serves(scaled, 1, version=1)


def test_an_adapter(scaled, saved, assert_serves, tmp_path):
    tuned = serving.with_adapter(saved[0].model)
    tuned.save_pretrained(tmp_path)
    scaled.load_lora_adapter("tuned", str(tmp_path))
    assert_matches(tuned, scaled.rollout(PROMPTS, lora_path="tuned", **SAMPLING))
    scaled.unload_lora_adapter("tuned")
    assert_serves(scaled, 0, version=0)


# These end the servers, so they come last.


def test_a_worker_that_dies_fails_the_calls_and_the_health_check(replicas):
    server = psutil.Process(replicas._backend.children[0].process.pid)
    workers = server.children()
    assert len(workers) == 2
    replicas.pause_generation("in_place")
    call = spawn(replicas.rollout, PROMPTS)
    serving.until(lambda: replicas.stats()["waiting"])
    workers[-1].kill()
    with pytest.raises(RuntimeError, match="rank 1 has died"):
        call.result(30)
    assert requests.get(f"{replicas.url}/health", timeout=30).status_code == 503
    serving.until(lambda: not server.children())  # the other replica's too


def test_the_second_node_ends_with_the_first(nodes):
    client, node = nodes
    [worker] = psutil.Process(node.pid).children()
    client.shutdown()
    assert node.wait(30) == 0
    assert not worker.is_running()


def test_other_trainers_learn_the_number_of_ranks(replicas):
    paths = ("/get_world_size", "/get_world_size?include_dp=false", "/server_info?config_format=json")
    world, replica, info = (requests.get(replicas.url + path, timeout=60).json() for path in paths)
    assert (world["world_size"], replica["world_size"], info["num_gpus"]) == (4, 2, 4)
    assert info["vllm_config"]["parallel_config"]["data_parallel_size"] == 2
