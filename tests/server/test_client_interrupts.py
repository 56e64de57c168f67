"""A client beside Ctrl-C, forks and `datasets`."""

import gc
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import datasets
import pytest
from interrupts import interrupt
from plain_http import PROMPT
from serving import until

from rollout import RolloutClient

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*use of fork:DeprecationWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

KEPT = []


def is_interrupted(work, step):
    reached, raised = interrupt(work, step)
    if work.func is in_a_block:  # as a notebook does. A stream that is kept goes on, like any other
        KEPT.append(raised)
    del raised  # its traceback leads back to this frame
    return reached


def in_a_block(client):
    with client.awake():
        pass


def in_a_stream(client):
    client.generate(input_ids=PROMPT, stream=True).close()


@pytest.mark.parametrize("work", [RolloutClient.stats, in_a_block, in_a_stream])
def test_ctrl_c_at_any_point_leaves_no_lock_no_hold_and_no_request(server, work, request):
    gc.disable()  # a request must not have to wait for the collector
    request.addfinalizer(gc.enable)
    with RolloutClient(server.url) as client, ThreadPoolExecutor(1) as other_thread:
        client.pause_generation()  # so that a request that is left behind stays
        for step in itertools.count():
            if not is_interrupted(partial(work, client), step):
                break
            other_thread.submit(client.stats).result(30)
            until(lambda: not server.stats()["waiting"])
            if work is in_a_block:  # a hold that was left open would keep the cache from being released
                in_a_block(client)
                until(lambda: "kv_cache" in server.stats()["released"])
    assert step > 20


def test_a_fork_at_any_point_of_another_threads_call(server):
    """That thread stands still at each point in turn, with whatever locks it has there."""
    context = multiprocessing.get_context("fork")
    with RolloutClient(server.url) as client:
        client.stats()
        for step in itertools.count(0, 4):
            steps, reached, go_on = itertools.count(), threading.Event(), threading.Event()

            def profile(*_, step=step, steps=steps, reached=reached, go_on=go_on):
                if next(steps) == step:
                    reached.set()
                    go_on.wait()

            def call(reached=reached, profile=profile):
                sys.setprofile(profile)
                client.stats()
                sys.setprofile(None)
                reached.set()

            (thread := threading.Thread(target=call)).start()
            reached.wait()
            (child := context.Process(target=client.stats, daemon=True)).start()
            child.join(30)
            go_on.set()
            thread.join()
            assert child.exitcode == 0
            if next(steps) <= step:
                break
    assert step > 20


def test_datasets_takes_no_completion_from_its_cache(server, saved, tmp_path):
    datasets.Dataset.from_dict({"ids": [PROMPT]}).save_to_disk(tmp_path / "prompts")
    client = server

    def versions():
        def complete(row):
            return {"versions": client.rollout([row["ids"]], max_new_tokens=1).weight_versions[0]}

        return datasets.load_from_disk(tmp_path / "prompts").map(complete)[0]["versions"]

    assert versions() == [0]
    client.update_weights_from_disk(saved[1].folder)
    assert versions() == [1]
