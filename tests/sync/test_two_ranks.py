"""Real frameworks on two ranks, with an engine each and a server in another process. See rank_scenarios.py."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import serving
from rank_scenarios import SCENARIOS

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def outcomes(request, shared_server, saved, tmp_path_factory):
    """For each rank, what became of each scenario that was selected; and their output."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    serving.reset(shared_server, saved[0])
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1",
        f"--master-port={port}", HERE / "rank_scenarios.py", shared_server.url, saved[1].folder, folder, *names,
    ]  # fmt: skip
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2])),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "HF_HUB_OFFLINE": "1",
    }
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as run:
        try:
            with suppress(subprocess.TimeoutExpired):
                run.wait(540)
        finally:
            run.terminate()
    ranks = [dict(map(json.loads, path.read_text().splitlines())) for path in folder.glob("*.jsonl")]
    return ranks, (folder / "log").read_text()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(outcomes, name):
    ranks, log = outcomes
    if failures := [rank[name] for rank in ranks if rank.get(name)]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum(name in rank for rank in ranks) == 2, f"the ranks did not get this far:\n{log[-5000:]}"
