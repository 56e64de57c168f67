"""Weights between processes that share one GPU: CUDA IPC, and real NCCL over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import serving
import torch
from support import assert_matches, random_prompts, tiny_model
from torch_sender import FORMS, TorchSender

from weight_sync import WeightSync

pytestmark = pytest.mark.gpu

DEVICE, BACKEND = "cuda", "nccl"


def own_host(name):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines."""
    return {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="module")
def gpu_server(saved):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in own_host("server").items():
            patch.setenv(name, value)
        with patch.context() as own:
            own.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{torch.cuda.get_device_properties(0).uuid}")
            client = serving.launch(saved[0].folder, patch, device=DEVICE, max_running_requests=2, dist_timeout=20)
        patch.setenv("NCCL_HOSTID", "trainer")
        with client:
            yield client


@pytest.fixture
def client(gpu_server, saved):
    serving.reset(gpu_server, saved[0])
    return gpu_server


def assert_serves(client, model):
    assert_matches(model, client.rollout(random_prompts(40), n=2, max_new_tokens=6))


def trainer(role, client, **environment):
    path = os.pathsep.join(sys.path)
    command = [sys.executable, Path(__file__).with_name("gpu_trainer.py"), role, client.url]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path, **environment})


@pytest.mark.parametrize(("transport", "place"), [("ipc", DEVICE), ("nccl", DEVICE), ("ipc", "cpu"), ("nccl", "cpu")])
def test_a_push_by_each_transport(client, transport, place):
    model, environment = tiny_model(seed=1).to(place), dict(os.environ)
    with WeightSync(model, client, transport, timeout=30) as sync:
        for version in (1, 2):
            model.model.norm.weight.data.mul_(1.5)
            assert sync.push() == version
            assert_serves(client, model)
    assert dict(os.environ) == environment


def test_tensors_through_the_client(client):
    model = tiny_model(seed=1).to(DEVICE)
    client.update_weights_from_tensor(model.state_dict())
    assert_serves(client, model)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_sglangs_handles_are_read_and_given_back(client, form, patched):
    model = tiny_model(seed=1).to(DEVICE)
    torch.cuda.ipc_collect()
    before = torch.cuda.memory_allocated()
    TorchSender(client.url, DEVICE).send_handles(model.state_dict(), form, patched)
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() <= before
    assert_serves(client, model)


def test_sglangs_broadcast(client):
    sender = TorchSender(client.url, DEVICE, BACKEND)
    with sender.group():
        for seed, flattened in ((1, False), (2, True)):
            model = tiny_model(seed=seed)
            sender.broadcast(model.state_dict(), flattened)
            assert_serves(client, model)


@pytest.mark.parametrize("role", ["push", "pickle"])
def test_expandable_segments(client, role):
    assert trainer(role, client, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True").wait(120) == 0
    assert_serves(client, tiny_model(seed=1))


def test_fsdp_on_two_ranks(client, tmp_path):
    group = {"WORLD_SIZE": "2", "MEETING": f"file://{tmp_path}/store"}
    ranks = [trainer("fsdp", client, RANK=str(rank), **group, **own_host(f"rank{rank}")) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_server_outlives_a_trainer_that_dies_in_mid_broadcast(client):
    assert trainer("die", client).wait(120) == -9
    model = tiny_model(seed=2).to(DEVICE)
    with WeightSync(model, client, "nccl", timeout=60) as sync:
        sync.push()
    assert_serves(client, model)
