"""What only a process of its own can show. Starting one is slow, so each shows several things."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from processes import python_path
from torch_sender import own_port

HERE = Path(__file__).parent


@contextmanager
def python(temporary_folder, *arguments):
    paths = python_path(HERE, *HERE.parents[:2])
    environment = {**os.environ, "PYTHONPATH": paths, "TMPDIR": str(temporary_folder), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def output_of(temporary_folder, *arguments):
    with python(temporary_folder, *arguments) as process:
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    return output


def test_the_scheduler_imports_no_torch_and_the_engine_none_of_transformers_models(tmp_path):
    program = (
        "import sys, rollout.scheduler.scheduler; print({'torch', 'transformers'} & set(sys.modules)); "
        "import rollout.api.engine; "
        "print(bool({'transformers.modeling_utils', 'torchvision', 'av'} & set(sys.modules)))"  # seconds more
    )
    assert output_of(tmp_path, "-c", program) == "set()\nFalse\n"


BUSY = """
import logging, sys
for name in ("triton", "flashinfer", "peft", "llguidance", "cuda"):
    sys.modules[name] = None
from harness import A, B, assert_serves, in_flight
from rollout import RolloutEngine
from weight_sync.sources.model import ModelSource

logging.basicConfig(level="INFO")
parked, generating, loading = (RolloutEngine(A, device="cpu") for _ in range(3))
assert_serves(parked, A)
parked.release_memory_occupation()
in_flight(generating, manual=True)
with loading.open_update(ModelSource(B).read().manifest()) as update:
    update.write(list(B.state_dict().items())[:5])
    print("busy", flush=True)
    input()
"""


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A process without the optional packages, whose engines are parked, generating and half loaded."""
    folder, log = tmp_path_factory.mktemp("busy"), ""
    with python(folder, "-c", BUSY) as process:
        while (line := process.stdout.readline()) != "busy\n":
            assert line, log
            log += line
        yield process, folder, log


def test_it_runs_without_the_optional_packages_and_names_its_back_end(busy):
    _, _, log = busy
    assert "with torch attention" in log


def test_sigkill_leaves_nothing(busy):
    child, folder, _ = busy
    process = psutil.Process(child.pid)
    assert process.children() == []
    assert process.net_connections("all") == []
    assert [area.path for area in process.memory_maps() if area.path.startswith("/dev/shm")] == []
    child.kill()
    child.wait()
    torchs_own = "_remote_module_"  # which torch 2.9 writes when it is imported
    assert [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(torchs_own)] == []


RANK = """
import os
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import torch
import torch.distributed as dist
from harness import PROMPT, assert_serves
from rollout import RolloutEngine
from support import tiny_model
from weight_sync import WeightSync

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(tiny_model(seed=dist.get_rank()))
engine = RolloutEngine(model, device="cpu", random_seed=0)
with engine.awake():
    [completion] = engine.rollout([PROMPT], max_new_tokens=8).completion_ids
ids = torch.tensor([PROMPT + completion])
model(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
WeightSync(model, engine).push()
engine.resume_memory_occupation()
assert_serves(engine, model.module)

gathered = [None, None]
dist.all_gather_object(gathered, (completion, engine.weights_checksum()))
completions, checksums = zip(*gathered)
assert completions[0] != completions[1], "the ranks drew the same sample"
assert checksums[0] == checksums[1]

stream = engine.generate(input_ids=PROMPT, sampling_params={"n": 64, "max_new_tokens": 450}, stream=True)
next(stream)
if dist.get_rank():  # one rank exits idle, and the other in mid-generation
    stream.close()
del model
dist.destroy_process_group()
print("trained")
"""


def test_torchrun_ranks_train_with_an_engine_each_and_exit_without_shutdown(tmp_path):
    with own_port() as port:
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
        output = output_of(tmp_path, "-m", "torch.distributed.run", *options, sys.executable, "-c", RANK)
    assert output.count("trained") == 2
    assert "Traceback" not in output
