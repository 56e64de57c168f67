"""Real frameworks on two ranks, with an engine each and a server in another process. See rank_scenarios.py."""

import os
import sys
from pathlib import Path

import pytest
import serving
from processes import python_path
from rank_scenarios import SCENARIOS
from torch_sender import own_port
from two_ranks import assert_passed, outcomes_of

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def outcomes(request, shared_server, saved, tmp_path_factory):
    """For each rank, what became of each scenario that was selected; and their output."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    serving.reset(shared_server, saved[0])
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "PYTHONPATH": python_path(*HERE.parents[:2]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
    }
    with own_port() as port:
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            HERE / "rank_scenarios.py",
            shared_server.url,
            saved[1].folder,
            folder,
            *names,
        ]
        return outcomes_of(command, folder, env=environment)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(outcomes, name):
    assert_passed(name, *outcomes)
