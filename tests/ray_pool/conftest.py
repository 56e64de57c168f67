import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read on import. On any system, it keeps Ray on 127.0.0.1

import ray
from ray.util.placement_group import placement_group


@pytest.fixture(scope="session")
def start_ray():
    """The GPUs need exist only in Ray's books. Instances share a home, where the first leaves this process's token."""
    home = Path(tempfile.mkdtemp(prefix="ray"))  # pytest's are too long for a socket
    # Without this file, Ray asks the metadata addresses of three clouds where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    usual = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
    usual["RAY_worker_niceness"] = "0"  # at Ray's 15, the other tests starve the actors past their deadlines

    @contextmanager
    def start(gpus, **environment):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (usual | environment).items():
                patch.setenv(name, value)
            ray.init(
                "local",
                num_cpus=2,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(home),
            )
        try:
            yield
        finally:
            ray.shutdown()

    yield start
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="module")
def trainers_group(start_ray):
    with start_ray(gpus=1):
        yield placement_group([{"CPU": 1, "GPU": 1}])
