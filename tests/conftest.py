import atexit
import gc
import json
import logging
import mmap
import os
import signal
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    if find_spec("triton"):
        import interpreter

        interpreter.speed_up()

os.environ["ROLLOUT_DIST_SECRET"] = "of the tests"  # or nodes would keep one in the home folder

import serving
from processes import python_path, share_exports
from thread_ranks import ThreadWorkers

from rollout import RolloutEngine
from rollout.memory.host import HostRegion


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the engines of the unmarked tests run: cpu or cuda")
    parser.addoption("--engine", type=json.loads, default={}, help="JSON: more options for those, such as dp_size")


def pytest_configure(config):
    """A run in the background starts with SIGINT ignored, and would hand that on to the processes of its tests."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["PYTHONPATH"] = python_path(*os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if "TESTS_EXPORTS_FILE" not in os.environ:  # as it is in xdist's workers
        config.add_cleanup((folder := TemporaryDirectory()).cleanup)
        share_exports(Path(folder.name, "exports.pickle"))
    atexit.register(gc.unfreeze)  # or Triton's bindings report what `frozen_heap` holds as leaks


def can_run(item):
    if not item.get_closest_marker("gpu"):
        return True
    return torch.cuda.is_available() and ("flashinfer" not in item.name or find_spec("flashinfer") is not None)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Trainers collect garbage at every start, and it takes half a second to walk all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Host memory starts as NaN, so that reading what was never written, or what was released, shows."""
    plain_map = HostRegion._map

    def poisoned_map(region, offset, size):
        mapped = plain_map(region, offset, size)
        if mapped:
            with suppress(AttributeError, OSError):  # in small pages, a cache's first 16 MiB cost more than most tests
                region._mapping.madvise(mmap.MADV_HUGEPAGE, offset, size)
            region._bytes[offset : offset + size].numpy().fill(0xFF)
        return mapped

    monkeypatch.setattr(HostRegion, "_map", poisoned_map)


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that a test has run in this process leaves its own."""
    logging.getLogger("rollout").setLevel(logging.NOTSET)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def make_engine(request, monkeypatch):
    """RolloutEngine with small tables. At the end of the test, its pages are audited and it is shut down.

    On the CPU, its other ranks are threads. Calls without a seed draw the same in every run of the test.
    """
    engines, device = [], request.config.getoption("--device")

    def make(model, tokenizer=None, **options):
        defaults = {"device": device, "page_size": 16, "max_running_requests": 32, "chunked_prefill_size": 256}
        options = {**defaults, "random_seed": 0, **request.config.getoption("--engine"), **options}
        with monkeypatch.context() as patch:
            if device == "cpu":
                patch.setattr("rollout.distributed.launch.WorkerProcesses", ThreadWorkers)
            elif (ranks := options.get("tp_size", 1) * options.get("dp_size", 1)) > 1:
                options.update(device=None, devices=[0] * ranks)
            engines.append(RolloutEngine(model, tokenizer, **options))
        return engines[-1]

    yield make
    for engine in engines:
        with engine:
            if not engine._backend.loop.state.closed:
                with engine._backend.loop.exclusive():
                    for replica in engine._backend.loop.replicas:
                        replica.scheduler.audit()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Checkpoints A and B, with a tokenizer."""
    return [serving.save_tiny_model(tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("AB")]


@pytest.fixture(scope="session")
def shared_server(saved, tmp_path_factory, pytestconfig):
    options = {"device": pytestconfig.getoption("--device"), "file_storage_path": tmp_path_factory.mktemp("storage")}
    with serving.launch(saved[0].folder, pytest.MonkeyPatch(), served_model_name="tiny", **options) as client:
        yield client


@pytest.fixture
def server(shared_server, saved):
    """A client of the one server that tests share, ready on A. At the end of the test, it must hold no page."""
    serving.reset(shared_server, saved[0])
    yield shared_server
    shared_server.abort_request(abort_all=True)
    assert shared_server.stats()["pages"]["held"] == 0
