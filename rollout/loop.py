"""The thread that runs steps, and how other threads hand it requests and take their turn at its state."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

import torch

from rollout.errors import OutOfMemoryError, StateError
from rollout.lifecycle import Lifecycle
from rollout.runner.pending import PendingStep
from rollout.runner.runner import Runner
from rollout.scheduler.scheduler import Scheduler
from rollout.types import Adapter, Request, Sample

logger = logging.getLogger("rollout")

_QUIET_START_SECONDS = 10  # a start with warm caches takes less


class Loop:
    """The scheduler and the runner belong to the loop's thread, except inside `turn`, where they are the caller's."""

    def __init__(self, scheduler: Scheduler, runner: Runner, lead: int, frugal: bool) -> None:
        """`lead` steps are launched beyond the one whose result is awaited. If `frugal`, idle means without memory."""
        self.scheduler, self.runner, self.state = scheduler, runner, Lifecycle()
        self._lead, self._frugal = lead, frugal
        self._in_flight: deque[PendingStep] = deque()
        self._process = os.getpid()

        self._changed = threading.Condition()  # guards everything below
        self._live: dict[Request, set[str]] = {}  # with its request ids
        self._live_ids: set[str] = set()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._held: list[Request] = []  # arrived while someone waits for the engine to run dry
        self._holds = 0
        self._doomed: dict[str, float] = {}  # request ids that were aborted before they arrived, and until when
        self._busy = True
        self._turns_wanted = 0
        self._turn_owner: int | None = None

        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(started,), name="rollout-loop", daemon=True)
        self._thread.start()
        try:
            if not wait([started], _QUIET_START_SECONDS).done:
                logger.warning("Compiling kernels, with %s attention. Later starts reuse them", runner.backend)
            started.result()
        except BaseException:
            self.close()
            raise

    @property
    def waiting(self) -> int:
        """Samples that have no row yet."""
        with self._changed:
            return len(self.scheduler.waiting) + sum(len(request.samples) for request in (*self._arrived, *self._held))

    def submit(self, request: Request) -> None:
        self._check_caller()
        ids = {name for sample in request.samples for name in sample.names}
        with self._changed:
            if self._turn_owner == threading.get_ident():
                raise StateError("an update is open in this thread: leave its block before generating")
            self.state.check_accepts_requests()
            for adapter in {sample.prompt.adapter for sample in request.samples}:
                if adapter is not None and not adapter.loaded:
                    raise _unloaded(adapter)
            if taken := ids & self._live_ids:
                raise ValueError(f"rid {min(taken)!r} belongs to a request that is still running")
            if not request.samples:
                request.future.set_result(None)
                return
            self._live[request] = ids
            self._live_ids |= ids
            request.on_end = self._forget
            doomed = {name for name in ids & self._doomed.keys() if self._doomed.pop(name) > time.monotonic()}
            for sample in request.samples if doomed else ():
                if doomed.intersection(sample.names):
                    request.abort(sample)
            (self._held if self._holds else self._arrived).append(request)
            self._changed.notify_all()

    def cancel(self, request: Request) -> None:
        """Abort a request that nobody waits for any more. Does not block."""
        with self._changed:
            if request in self._live:
                self._forget(request)
                self._cancelled.append(request)
                self._changed.notify_all()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no step is in flight, and keep it so. One thread has the turn at a time; it may nest."""
        self._check_caller()
        me = threading.get_ident()
        if self._turn_owner == me:
            yield
            return
        with self._changed:
            self._turns_wanted += 1
            try:
                self._changed.wait_for(lambda: not self._busy and self._turn_owner is None)
            finally:
                self._turns_wanted -= 1
                self._changed.notify_all()
            self.state.check_alive()
            self._turn_owner = me
        try:
            with self._changed:
                self._take_in()
            yield
        finally:
            with self._changed:
                self._turn_owner = None
                self._changed.notify_all()

    @contextmanager
    def settled_turn(self) -> Iterator[None]:
        """A turn after the requests so far have finished, or at once if they cannot run. Newer ones wait for it."""
        self._check_caller()
        if self._turn_owner == threading.get_ident():  # nothing can finish during this thread's own turn
            yield
            return

        def settled() -> bool:
            return not self.state.computes or (self.scheduler.idle and not self._arrived)

        with self._changed:
            self._holds += 1
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(settled)
                with self.turn():
                    if settled():  # another thread may have continued a paused engine in between
                        yield
                        return
        finally:
            self._let_held_in()

    def abort(self, chosen: Callable[[Sample], bool]) -> None:
        """Inside a turn."""
        with self._changed:
            self._abort_held(chosen)
        self.scheduler.abort(chosen)

    def abort_on_arrival(self, rid: str, seconds: float) -> None:
        """Inside a turn. Unless `rid` is running, abort the next request of that name, if it comes in time."""
        with self._changed:
            now = time.monotonic()
            self._doomed = {name: until for name, until in self._doomed.items() if until > now}
            if rid not in self._live_ids:
                self._doomed[rid] = now + seconds

    def fail_all(self, error: Exception) -> None:
        """Inside a turn."""
        with self._changed:
            for request in list(self._live):
                request.fail(error)
        self.abort(lambda _: True)

    def withdraw(self, adapter: Adapter) -> None:
        """Inside a turn. Fail the requests that need an adapter, now and later."""
        with self._changed:
            adapter.loaded = False
            needy = {request for request in self._live if any(s.prompt.adapter is adapter for s in request.samples)}
            for request in needy:
                request.fail(_unloaded(adapter))
            self._take_in()
        self.abort(lambda sample: sample.request in needy)

    def rest(self) -> None:
        """If no request is left, wait until the loop has come to rest."""
        with self._changed:
            self._changed.wait_for(lambda: self._live or not self._busy)

    def free_memory(self) -> None:
        """While the scheduler is idle: give up KV and workspace, which the next step maps again."""
        self.scheduler.pool.empty()
        self.runner.release(cache=True)

    def close(self) -> None:
        """End the thread. Calls that are still waiting raise."""
        if os.getpid() != self._process:
            return
        with self._changed:
            self.state.closed = True
            self._changed.notify_all()
        if threading.current_thread() is not self._thread and threading.get_ident() != self._turn_owner:
            self._thread.join()

    def _check_caller(self) -> None:
        if os.getpid() != self._process:
            raise StateError("the engine was created before this process was forked; create one in this process")
        if threading.current_thread() is self._thread:  # not its ident, which a later thread may inherit
            raise StateError("the engine cannot be called from a logit processor, which runs inside its step")

    def _forget(self, request: Request) -> None:
        with self._changed:
            self._live_ids -= self._live.pop(request, set())
            request.on_end = None  # results outlive the engine, and must not keep it

    def _let_held_in(self) -> None:
        with self._changed:
            self._holds -= 1
            if not self._holds:
                held, self._held = self._held, []
                try:
                    self.state.check_accepts_requests()
                    self._arrived += held
                except StateError as error:
                    for request in held:
                        request.fail(error)
            self._changed.notify_all()

    def _abort_held(self, chosen: Callable[[Sample], bool]) -> None:
        for request in self._held:
            for sample in request.samples:
                if sample.finish is None and chosen(sample):
                    request.abort(sample)

    def _take_in(self) -> None:
        for request in self._arrived:
            self.scheduler.add(request)
        self._arrived.clear()
        if self._cancelled:
            cancelled, self._cancelled = set(self._cancelled), []
            self.abort(lambda sample: sample.request in cancelled)

    def _run(self, started: Future[None]) -> None:
        try:
            with torch.inference_mode(), self.runner.context():
                self.runner.warm_up()
                started.set_result(None)
                while self._wait_for_work():
                    self._step()
        except BaseException as error:
            self.state.failure = error
            if not started.done():
                started.set_exception(error)
        finally:
            self._end()

    def _wait_for_work(self) -> bool:
        """False once the engine is closed."""
        with self._changed:
            while True:
                if self._turn_owner is None:
                    if self._in_flight:
                        self._take_in()
                        return True
                    if self.state.closed:
                        return False
                    self._take_in()
                    if self._may_launch() and not self.scheduler.idle:
                        self._busy = True
                        return True
                    if self._frugal and self.scheduler.idle and self.runner.workspace.mapped:
                        self.free_memory()
                if self._busy:
                    self._busy = False
                    self._changed.notify_all()
                self._changed.wait()

    def _may_launch(self) -> bool:
        return self.state.computes and not self._turns_wanted

    def _step(self) -> None:
        if len(self._in_flight) <= self._lead and self._may_launch():
            try:
                self.runner.wake()
            except OutOfMemoryError as error:
                self.fail_all(error)
                return
            if (plan := self.scheduler.plan()) is not None:
                self._in_flight.append(self.runner.launch(plan))
                return
        if self._in_flight:
            step = self._in_flight.popleft()
            self.scheduler.commit(step.plan, step.result())

    def _end(self) -> None:
        with self._changed:
            self.state.closed, self._busy = True, False
            for request in list(self._live):
                try:
                    self.state.check_alive()
                except StateError as error:
                    request.fail(error)
            self._changed.notify_all()
        self.runner.close()


def _unloaded(adapter: Adapter) -> ValueError:
    return ValueError(f"the adapter {adapter.name!r} has been unloaded")
