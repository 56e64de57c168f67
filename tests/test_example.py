import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "grpo.py"


@pytest.mark.hub
def test_the_example_trains_on_logprobs_that_follow_its_updates(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, EXAMPLE, "--steps", "2"]
    output = subprocess.run(
        command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    gaps = [float(gap) for gap in re.findall(r"^ +\d+ +[\d.]+ +(\S+)", output, re.MULTILINE)]
    assert len(gaps) == 2
    assert max(gaps) < 1e-4  # the second is measured after a push
    assert output.count("Held-out reward") == 2
    assert (tmp_path / "grpo.png").stat().st_size > 0
