"""Runs the example, and so verl's own entry point, on a Ray that stays on this machine.

python tests/verl_plugin/entry_point.py cpu|cuda [verl's overrides]
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

HERE = Path(__file__).resolve().parent
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on any system, it keeps Ray on 127.0.0.1
ON_CPU = {"VERL_USE_EXTERNAL_MODULES": "cpu_platform", "VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
IN_FP32_ON_CPU = [
    "trainer.device=cpu",
    "actor_rollout_ref.rollout.dtype=float32",
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=False",
]


@contextmanager
def local_ray(device):
    """A home folder, the environment of a process that starts Ray, and the arguments of its `ray.init`."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # short, for Ray's sockets
        # Without this file, Ray asks the metadata addresses of three clouds where it is, even with its reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = LOOPBACK | {
            "HOME": home,
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [HERE, HERE.parents[1], os.getenv("PYTHONPATH")]))),
        }
        options = {"address": "local", "num_cpus": 16, "include_dashboard": False, "object_store_memory": 200 << 20}
        options |= {"_node_ip_address": "127.0.0.1", "_temp_dir": home}
        if device == "cpu":
            environment |= ON_CPU
            options["num_gpus"] = 2
        yield home, environment, options


def train(device, *overrides):
    """verl's metrics of each step."""
    with local_ray(device) as (home, environment, options):
        metrics = Path(home, "metrics.jsonl")
        environment["VERL_FILE_LOGGER_PATH"] = str(metrics)
        settings = ["trainer.logger=[console,file]", *(IN_FP32_ON_CPU if device == "cpu" else ())]
        settings += [f"++ray_kwargs.ray_init.{name}={value}" for name, value in options.items()]
        command = [sys.executable, HERE.parents[1] / "examples/verl_grpo.py", *settings, *overrides]
        with subprocess.Popen(command, env=os.environ | environment, cwd=home, start_new_session=True) as run:
            try:
                assert run.wait() == 0
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(run.pid, signal.SIGKILL)
        return [json.loads(line)["data"] for line in metrics.read_text().splitlines()]


if __name__ == "__main__":
    columns = [
        "critic/score/mean",
        "training/rollout_probs_diff_max",
        "rollout_corr/kl",
        "timing_s/gen",
        "timing_s/step",
    ]
    steps = train(*sys.argv[1:])
    print(*columns)
    for step in steps:
        print(*(f"{step.get(column, float('nan')):{len(column)}.3g}" for column in columns))
