import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

H100_SHARED_MEMORY = 232448


@pytest.mark.timeout(600)  # over a hundred builds, which take minutes on a busy core
def test_every_kernel_compiles_for_an_h100():
    """The interpreter accepts much that the compiler does not, and skips the GPU-only branches."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = Path(__file__).with_name("hopper_build.py")
    output = subprocess.run([sys.executable, script], env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = json.loads(output)
    assert {kernel["name"] for kernel in kernels} == {
        "_embed", "_copy_pages", "_rms_norm", "_project", "_silu_mul", "_rotate_and_store", "list_items",
        "_attend_prompts", "_attend_parts", "_merge_parts", "_find_cuts", "_draw_slices", "_advance",
        "_lower", "_raise", "_route", "_list_choices", "_multiply_grouped", "_combine",
        "_merge_segments", "_score", "_search", "_guess",
    }  # fmt: skip
    for kernel in kernels:
        assert kernel["shared"] <= H100_SHARED_MEMORY
        # A kernel that is launched early and never waits would race with the one before it.
        assert ("griddepcontrol.wait" in kernel["ptx"]) == (kernel["name"] not in ("_copy_pages", "_score"))
