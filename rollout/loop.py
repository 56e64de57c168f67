"""The threads that run steps, one for each replica, and how others hand them requests and take their turn."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

import torch

from rollout.errors import ClosedError, StateError
from rollout.lifecycle import Lifecycle
from rollout.replica import Replica
from rollout.scheduler.dispatch import Dispatcher
from rollout.types import Adapter, Request, Sample

logger = logging.getLogger("rollout")

_QUIET_START_SECONDS = 10  # a start with warm caches takes less
_STUCK_SECONDS = 15  # for which a failed engine waits for a thread, whose device may never answer


class Loop:
    """A replica belongs to its thread, except inside `turn`, where all are the caller's."""

    def __init__(self, replicas: Sequence[Replica], frugal: bool) -> None:
        """If `frugal`, idle means without memory."""
        self.replicas, self.state, self._frugal = replicas, Lifecycle(), frugal
        self._process = os.getpid()

        self._changed = threading.Condition()  # guards everything below
        self._dispatcher = Dispatcher([replica.scheduler for replica in replicas])
        self._live: dict[Request, set[str]] = {}  # with its request ids
        self._live_ids: set[str] = set()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._held: list[Request] = []  # arrived while someone waits for the engine to run dry
        self._holds = 0
        self._doomed: dict[str, float] = {}  # request ids that were aborted before they arrived, and until when
        self._turns_wanted = 0
        self._turn_owner: int | None = None
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """One replica after another, so that each kernel is compiled once."""
        for replica in self.replicas:
            started: Future[None] = Future()
            replica.busy = True
            replica.runner.report_failures(self._crash)
            thread = threading.Thread(target=self._run, args=(replica, started), name="rollout-loop", daemon=True)
            self._threads.append(thread)
            thread.start()
            if not wait([started], _QUIET_START_SECONDS).done:
                logger.warning("Compiling kernels, with %s attention. Later starts reuse them", replica.runner.backend)
            while not wait([started], 1).done:
                self.state.check_alive()
            started.result()

    @property
    def waiting(self) -> int:
        """Samples that have no row yet."""
        with self._changed:
            queued = len(self._dispatcher) + sum(len(replica.scheduler.waiting) for replica in self.replicas)
            return queued + sum(len(request.samples) for request in (*self._arrived, *self._held))

    @property
    def idle(self) -> bool:
        return not self._dispatcher and all(replica.scheduler.idle for replica in self.replicas)

    @property
    def _busy(self) -> bool:
        return self.state.failure is None and any(replica.busy for replica in self.replicas)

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
            request.lock, request.on_end, request.on_enough = self._changed, self._forget, self._stop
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
                self._take_in(self.replicas)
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
            return not self.state.computes or (self.idle and not self._arrived)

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

    def abort(self, chosen: Callable[[Sample], bool], *, held: bool = True) -> None:
        """Inside a turn. Without `held`, the requests that wait for a settled turn are spared."""
        with self._changed:
            if held:
                self._abort_held(chosen)
            self._dispatcher.abort(chosen)
        for replica in self.replicas:
            replica.scheduler.abort(chosen)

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
            self._fail_live(error)
            self._take_in(self.replicas)

    def withdraw(self, adapter: Adapter) -> None:
        """Inside a turn. Fail the requests that need an adapter, now and later."""
        with self._changed:
            adapter.loaded = False
            needy = {request for request in self._live if any(s.prompt.adapter is adapter for s in request.samples)}
            for request in needy:
                request.fail(_unloaded(adapter))
            self._take_in(self.replicas)

    def rest(self) -> None:
        """If no request is left, wait until the loop has come to rest."""
        with self._changed:
            self._changed.wait_for(lambda: self._live or not self._busy)

    def close(self) -> None:
        """End the threads. Calls that are still waiting raise."""
        if os.getpid() != self._process:
            return
        with self._changed:
            self.state.closed = True
            self._changed.notify_all()
        if threading.current_thread() in self._threads or threading.get_ident() == self._turn_owner:
            return
        for thread in self._threads:
            while thread.is_alive() and self.state.failure is None:
                thread.join(1)
            thread.join(_STUCK_SECONDS)

    def _check_caller(self) -> None:
        if os.getpid() != self._process:
            raise StateError("the engine was created before this process was forked; create one in this process")
        if threading.current_thread() in self._threads:  # not by ident, which a later thread may inherit
            raise StateError("the engine cannot be called from a logit processor, which runs inside its step")

    def _forget(self, request: Request) -> None:
        """Its samples that have not finished are aborted, wherever they are."""
        self._live_ids -= self._live.pop(request, set())
        request.on_end = request.on_enough = None  # results outlive the engine, and must not keep it
        if request.finished < len(request.samples):
            self._stop(request)

    def _stop(self, request: Request) -> None:
        self._cancelled.append(request)
        self._changed.notify_all()

    def _fail_live(self, error: Exception) -> None:
        for request in list(self._live):
            request.fail(error)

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

    def _take_in(self, own: Sequence[Replica]) -> None:
        """`own` are the replicas that belong to this thread."""
        for request in self._arrived:
            self._dispatcher.add(request)
        self._arrived.clear()
        if self._cancelled:
            cancelled, self._cancelled = set(self._cancelled), []
            self._abort_held(lambda sample: sample.request in cancelled)
            self._dispatcher.abort(lambda sample: sample.request in cancelled)
            for replica in self.replicas:
                replica.cancelled |= cancelled
            self._changed.notify_all()
        for replica in own:
            replica.drop_cancelled()

    def _run(self, replica: Replica, started: Future[None]) -> None:
        try:
            with torch.inference_mode(), replica.runner.context():
                replica.runner.warm_up()
                started.set_result(None)
                while self._wait_for_work(replica):
                    if (shortage := replica.step(self._may_launch())) is not None:
                        with self._changed:
                            self._fail_live(shortage)
        except BaseException as error:
            self._crash(error)
            if not started.done():
                started.set_exception(error)
        finally:
            with self._changed:
                replica.busy = False
                self._end()
            replica.runner.close()

    def _wait_for_work(self, replica: Replica) -> bool:
        """False once the engine is closed."""
        scheduler = replica.scheduler
        with self._changed:
            while True:
                if self._turn_owner is None:
                    if self.state.closed and (self.state.failure is not None or not replica.in_flight):
                        return False
                    self._take_in([replica])
                    if self._dispatcher and self._may_launch():
                        self._dispatcher.supply(scheduler)
                        if not scheduler.idle:  # what it has left may be for a replica that sleeps
                            self._changed.notify_all()
                    if replica.in_flight or (self._may_launch() and not scheduler.idle):
                        replica.busy = True
                        return True
                    if self._frugal and scheduler.idle and replica.runner.workspace.mapped:
                        replica.free_memory()
                if replica.busy:
                    replica.busy = False
                    self._changed.notify_all()
                self._changed.wait()

    def _may_launch(self) -> bool:
        return self.state.computes and not self._turns_wanted

    def _crash(self, error: BaseException) -> None:
        """From any thread. Callers hear of it at once, even if a replica's thread is stuck."""
        with self._changed:
            cause = error.__cause__ if isinstance(error, ClosedError) else None  # a rank's failure, as a step met it
            self.state.failure = self.state.failure or cause or error
            self._end()

    def _end(self) -> None:
        self.state.closed = True
        try:
            self.state.check_alive()
        except StateError as error:
            self._fail_live(error)
        self._changed.notify_all()


def _unloaded(adapter: Adapter) -> ValueError:
    return ValueError(f"the adapter {adapter.name!r} has been unloaded")
