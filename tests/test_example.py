import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import python_path

EXAMPLE = Path(__file__).parent.parent / "examples" / "grpo.py"


@pytest.mark.hub
def test_the_example_trains_on_logprobs_that_follow_its_updates(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": python_path(*sys.path)}
    command = [sys.executable, EXAMPLE, "--steps", "2", "--held-out", "1"]
    output = subprocess.run(
        command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    gaps = [float(gap) for gap in re.findall(r"^ +\d+ +[\d.]+ +(\S+)", output, re.MULTILINE)]
    assert len(gaps) == 2
    assert max(gaps) < 1e-4  # the second is measured after a push
    assert output.count("Held-out reward") == 2
    assert (tmp_path / "grpo.png").stat().st_size > 0


@pytest.mark.parametrize("way", ["direct", "shared", "ipc", pytest.param("nccl", id="broadcast by gloo")])
def test_each_way_of_syncing_keeps_the_engine_on_the_trainers_weights(way, server, saved, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["sync.py", way, "--model", saved[1].folder, "--url", server.url])
    runpy.run_path(str(EXAMPLE.with_name("sync.py")))
    versions, gaps = zip(*re.findall(r"version (\d+): .* within (\S+)", capsys.readouterr().out), strict=True)
    assert versions == ("1", "2", "3")
    assert max(map(float, gaps)) < 1e-4
