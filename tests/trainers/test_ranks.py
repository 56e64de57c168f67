"""Trainers on two ranks, started by `accelerate launch` with the examples' settings. See trainer_scenarios.py."""

import os
import sys
from pathlib import Path

import pytest
import serving
from processes import python_path
from torch_sender import own_port
from trainer_scenarios import EXAMPLES, SCENARIOS
from two_ranks import assert_passed, outcomes_of

HERE = Path(__file__).parent
ON_THE_CPU = [name for name in SCENARIOS if name not in ("fsdp2, grpo with lora", "fsdp2, example")]  # to save time
ON_A_GPU = [name for name in SCENARIOS if not name.startswith("zero3") and "server" not in name]


def launch(request, test, config, url, checkpoint, folder, **environment):
    """For each rank, what became of each of the test's scenarios that was selected; and their output."""
    names = [item.callspec.params["name"] for item in request.session.items if item.function is test]
    path = python_path(*HERE.parents[:2], *sys.path)
    usual = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with own_port() as port:
        command = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--config_file",
            EXAMPLES / config,
            f"--main_process_port={port}",
            HERE / "trainer_scenarios.py",
            url,
            checkpoint,
            folder,
            *names,
        ]
        return outcomes_of(command, folder, env={**os.environ, **usual, **environment}, cwd=folder)


@pytest.fixture(scope="module")
def cpu_outcomes(request, shared_server, saved, tmp_path_factory):
    serving.reset(shared_server, saved[0])
    places = shared_server.url, saved[1].folder, tmp_path_factory.mktemp("ranks")
    return launch(request, test_on_two_ranks, "zero3.yaml", *places, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


@pytest.fixture(scope="module")
def gpu_outcomes(request, saved, tmp_path_factory):
    places = "no server", saved[1].folder, tmp_path_factory.mktemp("ranks")
    return launch(request, test_on_one_gpu, "fsdp2.yaml", *places, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_on_two_ranks(cpu_outcomes, name):
    assert_passed(name, *cpu_outcomes)


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_one_gpu(gpu_outcomes, name):
    assert_passed(name, *gpu_outcomes)
