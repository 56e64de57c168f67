"""Threads, event loops and torch modes that the engine is called from, and callers that stop waiting."""

import asyncio
import signal
import threading
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from harness import (
    PATIENCE,
    PROMPT,
    A,
    B,
    Gate,
    assert_serves,
    in_flight,
    in_thread,
    queued,
    results,
    settled_stats,
    wait_until,
)
from support import assert_matches, random_prompts

from rollout import StateError
from weight_sync import WeightSync


def assert_stopped_early(engine):
    stats = settled_stats(engine)
    assert (stats["running"], stats["waiting"], stats["pages"]["held"]) == (0, 0, 0)
    assert 0 < stats["generated_tokens"] < 100
    assert_serves(engine, A)


def test_threads_generate_while_others_push_and_interrupt(make_engine):
    engine, done = make_engine(A, max_running_requests=8), threading.Event()

    def generate(seed):
        batches = []
        while not batches or batches[-1].weight_versions[0][0] < 6:
            with engine.awake():
                batches.append(engine.rollout([PROMPT, *random_prompts(9, seed=seed)], n=2, max_new_tokens=6))
        return batches

    def push():
        WeightSync((B, A)[engine.weight_version % 2], engine).push()

    def between_steps(command):
        while not done.is_set():
            steps = engine.stats()["steps"]
            command()
            wait_until(lambda steps=steps: done.is_set() or engine.stats()["steps"] > steps)

    others = [in_thread(between_steps, command) for command in (push, engine.flush_cache, engine.weights_checksum)]
    try:
        batches = [batch for made in results([in_thread(generate, seed) for seed in range(4)]) for batch in made]
    finally:
        done.set()
    results(others)
    for batch in batches:
        [version] = {version for row in batch.weight_versions for version in row}
        assert_matches((A, B)[version % 2], batch)


def test_equal_prompts_from_separate_calls_prefill_once(make_engine):
    engine = make_engine(A, disable_radix_cache=True, chunked_prefill_size=16)
    engine.pause_generation()
    calls = [queued(engine, engine.rollout, [PROMPT, PROMPT], n=2, max_new_tokens=8) for _ in range(3)]
    engine.continue_generation()
    batches = results(calls)
    assert engine.stats()["prefilled_tokens"] == len(PROMPT)
    assert len({tuple(ids) for batch in batches for ids in batch.completion_ids}) == 12
    for batch in batches:
        assert_matches(A, batch)


def test_two_engines_keep_apart(make_engine):
    first, second = make_engine(A), make_engine(B)
    calls, gate = in_flight(first, manual=True)
    assert_serves(second, B)
    second.release_memory_occupation()
    second.shutdown()
    gate.open()
    for batch in results(calls):
        assert_matches(A, batch)
    assert_serves(first, A)


def test_blocking_and_async_calls_inside_an_event_loop(make_engine):
    engine = make_engine(A)
    gate = Gate(engine, manual=True)

    async def main():
        tasks = [asyncio.create_task(engine.async_rollout([PROMPT], max_new_tokens=24)) for _ in range(3)]
        await asyncio.to_thread(wait_until, lambda: gate.reached)  # the event loop is alive while they wait
        gate.open()
        WeightSync(B, engine).push()
        assert_serves(engine, B)
        return await asyncio.gather(*tasks)

    for batch in asyncio.run(main()):
        assert_matches(A, batch)


def test_a_cancelled_task_frees_its_pages_and_its_rid(make_engine):
    engine = make_engine(A)
    gate = Gate(engine)

    async def main():
        task = asyncio.create_task(engine.async_rollout([PROMPT], n=2, max_new_tokens=400, rid="mine"))
        await asyncio.to_thread(wait_until, lambda: gate.reached)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await engine.async_rollout([PROMPT], max_new_tokens=2, rid="mine")

    assert asyncio.run(main()).finish_reasons == ["length"]
    assert_stopped_early(engine)


@pytest.mark.parametrize("started", [False, True])
def test_a_dropped_stream_frees_its_pages(make_engine, started):
    engine = make_engine(A)
    gate = Gate(engine, manual=True)
    stream = engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 400}, stream=True)
    wait_until(lambda: gate.reached)
    if started:
        next(stream)
    del stream
    gate.open()
    wait_until(lambda: not engine.stats()["running"])
    assert_stopped_early(engine)


def test_ctrl_c_frees_the_pages(make_engine):
    engine = make_engine(A)
    gate = Gate(engine)

    def press():
        wait_until(lambda: gate.reached)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    in_thread(press)
    with pytest.raises(KeyboardInterrupt):
        engine.rollout([PROMPT], n=2, max_new_tokens=400)
    assert_stopped_early(engine)


@pytest.mark.parametrize("part", ["launch", "commit"])
def test_an_exception_inside_the_loop_reaches_every_caller(make_engine, monkeypatch, part):
    engine = make_engine(A)
    calls, gate = in_flight(engine, manual=True)
    stream = engine.generate(input_ids=PROMPT, stream=True)
    calls.append(in_thread(WeightSync(B, engine).push))
    wait_until(gate.is_wanted)
    calls += [queued(engine, engine.rollout, [PROMPT]), in_thread(list, stream)]

    def explode(*_):
        raise ZeroDivisionError("in the loop")

    monkeypatch.setattr(
        engine._backend.loop.replicas[0].runner if part == "launch" else engine._backend.loop.replicas[0].scheduler,
        part,
        explode,
    )
    gate.open()
    for call in [
        *(partial(call.result, PATIENCE) for call in calls),
        engine.flush_cache,
        lambda: engine.rollout([[1]]),
    ]:
        with pytest.raises(StateError, match=r"failed.*in the loop") as caught:
            call()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert engine.stats()["state"] == "failed"
    engine.shutdown()
    assert not any(engine.stats()["bytes"].values())


@contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference_mode": lambda _: torch.inference_mode(),
    "default device": lambda _: torch.device("meta"),
    "default bfloat16": lambda _: default_dtype(torch.bfloat16),
    "default float64": lambda _: default_dtype(torch.float64),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_torch_modes_change_nothing(make_engine, request, mode):
    sampling = {"n": 2, "max_new_tokens": 8, "seed": 0, "top_k": 50, "top_p": 0.9, "return_entropy": True}
    with MODES[mode](torch.device(request.config.getoption("--device")).type):
        engine = make_engine(A)
        before = engine.rollout([PROMPT], **sampling)
        engine.release_memory_occupation()
        WeightSync(B, engine).push()
        engine.weights_checksum()
        with engine.awake():
            after = engine.rollout([PROMPT], **sampling)
    assert_matches(A, before)
    assert_matches(B, after)
    # Nor does anything that was made inside the mode get in the way outside it.
    WeightSync(A, engine).push()
    with engine.awake():
        assert engine.rollout([PROMPT], **sampling).completion_ids == before.completion_ids
