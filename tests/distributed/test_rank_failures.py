"""Ranks that die, hang or never come. Workers are threads, except where only a process can show it."""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import serving
from core.harness import PATIENCE, PROMPT, A, B, assert_serves, in_flight, in_thread, wait_until
from processes import is_gone, python_path
from thread_ranks import ThreadWorkers, workers_of
from torch_sender import own_port

from rollout import RolloutEngine
from rollout.cli import main
from rollout.common.secret import find_secret
from rollout.distributed import rendezvous
from rollout.errors import ClosedError
from weight_sync import WeightSync

OPTIONS = {"device": "cpu", "tp_size": 2, "max_running_requests": 8}


def belongings():
    process = psutil.Process()
    sockets = {(each.fd, each.laddr) for each in process.net_connections()}
    return {*threading.enumerate(), *sockets, *process.children()}


@pytest.fixture
def nothing_is_left():
    """Call it while the engine is still referenced: nothing may wait for the garbage collector."""
    before = belongings()

    def check():
        with suppress(AssertionError):
            wait_until(lambda: belongings() <= before)
        assert belongings() - before == set()

    return check


@pytest.fixture
def on_threads(monkeypatch):
    monkeypatch.setattr("rollout.distributed.launch.WorkerProcesses", ThreadWorkers)


def assert_has_failed(engine, cause):
    assert engine.stats()["state"] == "failed"
    for call in (lambda: engine.rollout([PROMPT]), engine.release_memory_occupation, WeightSync(B, engine).push):
        with pytest.raises(ClosedError, match=cause):
            call()
    wait_until(lambda: not any(engine.stats()["bytes"].values()))


@pytest.mark.parametrize(("how", "cause"), [(signal.SIGKILL, "rank 1 has died"), (signal.SIGSTOP, "dist_timeout, 2 s")])
def test_a_worker_that_is_killed_or_stopped_in_a_rollout(nothing_is_left, how, cause):
    with RolloutEngine(A, dist_timeout=2, **OPTIONS) as engine:
        [worker] = engine._backend.parts.drivers[0]._workers._processes.values()
        calls, gate = in_flight(engine, manual=True)
        worker.send_signal(how)
        gate.open()
        for call in calls:
            with pytest.raises(ClosedError, match=cause):
                call.result(PATIENCE)
        assert_has_failed(engine, cause)
        nothing_is_left()


@pytest.mark.parametrize(
    ("part", "work"),
    [
        ("receive", lambda engine: WeightSync(B, engine).push()),
        ("runner.release", RolloutEngine.release_memory_occupation),
        ("weights.read_shard", RolloutEngine.weights_checksum),
    ],
    ids=["push", "release", "checksum"],
)
@pytest.mark.parametrize("how", ["dies", "hangs"])
def test_a_worker_that_is_lost_in_a_command(on_threads, nothing_is_left, part, work, how):
    with RolloutEngine(A, dist_timeout=0.5 if how == "hangs" else 600, **OPTIONS) as engine:
        [worker] = workers_of(engine)
        owner, _, method = part.rpartition(".")
        owner = getattr(worker, owner) if owner else worker

        def fail(*_, **__):
            delattr(owner, method)  # the rank's own clean-up needs the real one
            worker._channel.close() if how == "dies" else worker.ended.result()

        setattr(owner, method, fail)
        cause = "rank 1 has died" if how == "dies" else "dist_timeout|Timed out"
        with pytest.raises(ClosedError, match=cause):
            in_thread(work, engine).result(PATIENCE)
        assert_has_failed(engine, cause)
        nothing_is_left()


def test_an_error_in_a_workers_step_is_named(on_threads, nothing_is_left):
    with RolloutEngine(A, **OPTIONS) as engine:
        workers_of(engine)[0].runner.follow_step = lambda *_: 1 / 0
        with pytest.raises(ClosedError, match=r"rank 1: .*ZeroDivisionError"):
            in_thread(engine.rollout, [PROMPT]).result(PATIENCE)
        nothing_is_left()


def test_ctrl_c_in_a_rollout_leaves_the_engine_usable(on_threads):
    def interrupt(logits, rows):
        if len(rows[0]["output_ids"]) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return serving.dawdle(logits, rows)

    with RolloutEngine(A, **OPTIONS) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.rollout([PROMPT], max_new_tokens=400, custom_logit_processor=interrupt)
        engine.release_memory_occupation()  # which a sample that still ran would forbid
        engine.resume_memory_occupation()
        assert_serves(engine, A)


@pytest.mark.parametrize("how", ["shut down", "dropped"])
def test_an_engine_that_ends_leaves_nothing(on_threads, nothing_is_left, how):
    engine = RolloutEngine(A, dp_size=2, **OPTIONS)
    assert_serves(engine, A)
    workers = workers_of(engine)
    if how == "shut down":
        engine.shutdown()
    else:
        del engine
        gc.collect()
    nothing_is_left()
    assert [(each.ended.result(), each.weights.mapped) for each in workers] == [(None, 0)] * 2


GENERATING = """
import os, sys
from rollout import RolloutEngine

engine = RolloutEngine(sys.argv[1], device="cpu", tp_size=2, skip_tokenizer_init=True)
stream = engine.generate(input_ids=[1], sampling_params={"max_new_tokens": 500, "ignore_eos": True}, stream=True)
next(stream)
"""
ON_THREADS = (
    "import rollout.distributed.launch as launch, thread_ranks; launch.WorkerProcesses = thread_ranks.ThreadWorkers"
)
FORKS = """
if (loader := os.fork()) != 0:  # as for a data loader, which holds the wire open
    print(loader, flush=True)
sys.stdin.read()
os._exit(0)
"""


def script(text, folder):
    paths = python_path(serving.TESTS, Path(serving.TESTS).parent)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-W", "ignore", "-c", text, folder]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": paths}, text=True, **pipes)


def test_a_script_may_end_in_mid_generation(saved):
    with script(ON_THREADS + GENERATING, saved[0].folder) as owner:
        assert (owner.communicate(timeout=6 * PATIENCE)[1], owner.returncode) == ("", 0)


def test_the_worker_goes_when_its_owner_is_killed(saved):
    with script(GENERATING + FORKS, saved[0].folder) as owner:
        loader = next(int(line) for line in owner.stdout if line.strip().isdecimal())  # torch 2.9's gloo prints too
        [worker] = [child for child in psutil.Process(owner.pid).children() if child.pid != loader]
        owner.kill()
        wait_until(lambda: is_gone(worker.pid))


# Two machines


def node(port, **options):
    return RolloutEngine(A, nnodes=2, dist_init_addr=f"127.0.0.1:{port}", **OPTIONS, **options)


def test_a_machine_that_never_comes(nothing_is_left):
    with own_port() as port:
        with pytest.raises(TimeoutError, match=r"rank 1 did not join within 0\.2 s"):
            node(port, dist_timeout=0.2)
        with pytest.raises(TimeoutError, match=f"rank 0 did not answer at 127.0.0.1:{port}"):
            rendezvous.connect(rendezvous.Invitation("127.0.0.1", port, 2, "", 0.2), 1)
    nothing_is_left()


def test_a_misconfigured_node_is_turned_away_and_the_right_one_fails_with_node_0(nothing_is_left, capfd):
    with own_port() as port:
        starting = in_thread(node, port)
        with pytest.raises(ValueError, match=r"turned rank 2 away: .* with tp_size=2"):
            rendezvous.connect(rendezvous.Invitation("127.0.0.1", port, 4, find_secret(), PATIENCE), 2)
        flags = f"--device cpu --tp-size 2 --nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:{port}"
        status = in_thread(main, ["serve", "unread", *flags.split()])
        with starting.result(6 * PATIENCE) as engine:
            assert_serves(engine, A)
            engine._backend.parts.drivers[0].channels[0].close()  # all that node 1 would see of a SIGKILL
            assert status.result(PATIENCE) == 1
    assert "rank 0 has died" in capfd.readouterr().err
    nothing_is_left()
