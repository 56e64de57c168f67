"""Scenarios that two ranks run one after another, so that the processes start once."""

import json
import subprocess
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist


def record(folder, names, run):
    """On a rank: run each scenario, and write down what became of it."""
    with Path(folder, f"{dist.get_rank()}.jsonl").open("w") as file:
        for name in names:
            failure = None
            try:
                run(name)
            except (Exception, pytest.fail.Exception):
                failure = traceback.format_exc()
            print(json.dumps([name, failure]), file=file, flush=True)
            dist.barrier()


def outcomes_of(command, folder, **options):
    """For each rank that the command starts, what it recorded in `folder`; and their output."""
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as run:
        try:
            with suppress(subprocess.TimeoutExpired):
                run.wait(540)
        finally:
            run.terminate()
    ranks = [dict(map(json.loads, path.read_text().splitlines())) for path in folder.glob("*.jsonl")]
    return ranks, (folder / "log").read_text()


def assert_passed(name, ranks, log):
    if failures := [rank[name] for rank in ranks if rank.get(name)]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert sum(name in rank for rank in ranks) == 2, f"the ranks did not get this far:\n{log[-5000:]}"
