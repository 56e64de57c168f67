"""Two models that clearly differ, and ways to catch an engine in mid-generation however fast it is."""

import threading
import time
from concurrent.futures import Future

from support import assert_matches, random_prompts, tiny_model

A, B = tiny_model(seed=0), tiny_model(seed=1)  # shared: a test that changes a model builds its own
PROMPT = random_prompts(40)[0]  # two full pages, so that serving it warms the prefix cache
PATIENCE = 20  # seconds; reached only by a test that fails


def assert_serves(engine, model):
    batch = engine.rollout([PROMPT], n=2, max_new_tokens=4, seed=0)
    assert_matches(model, batch)
    assert batch.weight_versions == [[engine.weight_version] * 4] * 2


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def in_thread(function, *args, **kwargs):
    """A future of the call. The thread is a daemon, so that a deadlock fails one test and not the run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def queued(engine, call, *args, **kwargs):
    """Start a call on an engine that cannot take it up yet, and return its future once it waits."""
    before = len(engine._backend.loop._live)
    future = in_thread(call, *args, **kwargs)
    wait_until(lambda: future.done() or len(engine._backend.loop._live) > before)
    return future


def settled_stats(engine):
    """The last step in flight may still hold pages when a call returns."""
    with engine._backend.loop.exclusive():
        return engine.stats()


class Gate:
    """Stops the engine's loop at its second decoding step, when every sample has drawn a few tokens.

    The loop goes on when a command or a cancellation waits for it or, with `manual`, only after `open`.
    """

    def __init__(self, engine, manual=False):
        self._loop, self._manual = engine._backend.loop, manual
        self._launch, self._loop.replicas[0].runner.launch = self._loop.replicas[0].runner.launch, self._gated_launch
        self._decodes, self.reached, self._opened = 0, False, False

    def open(self):
        self._opened = True

    def is_wanted(self):
        loop = self._loop
        return bool(loop._exclusive_waiters or loop._holds or loop._cancelled)

    def _gated_launch(self, plan, catch_up):
        self._decodes += plan.decoding == len(plan.rows)
        if self._decodes == 2 and not self.reached:
            self.reached = True
            wait_until(lambda: self._opened or self._loop.state.closed or (self.is_wanted() and not self._manual))
        return self._launch(plan, catch_up)


def in_flight(engine, count=2, manual=False, **sampling):
    """The futures of `count` separate calls for 24 tokens each, and the gate behind which they are all running."""
    engine.pause_generation("in_place")
    sampling = {"max_new_tokens": 24, "seed": 0, **sampling}
    prompts = random_prompts(*(4 + index % 5 for index in range(count)), seed=1)
    calls = [queued(engine, engine.rollout, [prompt], rid=str(i), **sampling) for i, prompt in enumerate(prompts)]
    gate = Gate(engine, manual)
    engine.continue_generation()
    wait_until(lambda: gate.reached)
    assert engine.stats()["running"] == count
    return calls, gate


def results(calls):
    return [call.result(PATIENCE) for call in calls]
