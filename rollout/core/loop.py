"""The threads that run steps, one for each replica, and how others hand them requests and get exclusive access."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

import torch

from rollout.common.limits import MAX_EARLY_ABORTS
from rollout.common.request import Adapter, Request, Sample
from rollout.core.lifecycle import Lifecycle
from rollout.core.replica import Replica
from rollout.core.shield import POLL_SECONDS, check_interrupt, current_caller
from rollout.errors import ClosedError, StateError
from rollout.scheduler.dispatch import Dispatcher

logger = logging.getLogger("rollout")

_QUIET_START_SECONDS = 10  # a start with warm caches takes less
_STUCK_SECONDS = 15  # for which a failed engine waits for a thread, whose device may never answer


class Loop:
    """A replica belongs to its thread, except inside `exclusive`, where all are the caller's.

    A user's thread, which can be interrupted anywhere, calls only `submit`, `cancel` and the properties. Each leaves
    nothing locked or lost wherever it is cut short. The rest is for the shield's workers.
    """

    def __init__(self, replicas: Sequence[Replica], frugal: bool) -> None:
        """If `frugal`, idle means without memory."""
        self.replicas = replicas
        self.state = Lifecycle()
        self._frugal = frugal
        self.on_end: Callable[[], None] = lambda: None  # by a shutdown or a failure
        self._process = os.getpid()

        # It guards everything below. `with` takes it directly, because a condition's methods can be interrupted.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._dispatcher = Dispatcher([replica.scheduler for replica in replicas])
        self._live: dict[Request, list[str]] = {}  # with its request ids
        self._named: dict[str, list[Sample]] = {}  # by those ids
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []
        self._held: dict[Request, None] = {}  # arrived while someone waits for the engine to run dry
        self._holds = 0
        self._doomed: OrderedDict[str, float] = OrderedDict()  # ids that were aborted before they came, and until when
        self._exclusive_waiters = 0
        self._exclusive_owner: threading.Thread | None = None
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """One replica after another, so that each kernel is compiled once."""
        for replica in self.replicas:
            started: SimpleQueue[BaseException | None] = SimpleQueue()
            replica.busy = True
            replica.runner.ranks.on_failure(self._crash)
            thread = threading.Thread(target=self._run, args=(replica, started), name="rollout-loop", daemon=True)
            self._threads.append(thread)
            thread.start()
            error = self._await_start(started, replica.runner.backend)
            if error is not None:
                raise error

    def _await_start(self, started: SimpleQueue[BaseException | None], backend: str) -> BaseException | None:
        with suppress(Empty):
            return started.get(timeout=_QUIET_START_SECONDS)
        logger.warning("Compiling kernels, with %s attention. Later starts reuse them", backend)
        while True:
            with suppress(Empty):
                return started.get(timeout=1)
            self.state.check_alive()

    @property
    def has_exclusive(self) -> bool:
        return self._exclusive_owner is current_caller()

    @property
    def takes_commands(self) -> bool:
        """From this thread."""
        return os.getpid() == self._process and threading.current_thread() not in self._threads

    @property
    def waiting(self) -> int:
        """Samples that have no row yet."""
        self.check_process()
        with self._lock:
            queued = len(self._dispatcher) + sum(len(replica.scheduler.waiting) for replica in self.replicas)
            return queued + sum(len(request.samples) for request in (*self._arrived, *self._held))

    @property
    def idle(self) -> bool:
        return not self._dispatcher and all(replica.scheduler.idle for replica in self.replicas)

    @property
    def has_requests(self) -> bool:
        """False as soon as the last caller has its result, whose rows may not be `idle` yet."""
        return bool(self._live)

    @property
    def _busy(self) -> bool:
        return self.state.failure is None and any(replica.busy for replica in self.replicas)

    def submit(self, request: Request) -> None:
        self.check_caller()
        named: dict[str, list[Sample]] = {}
        for sample in request.samples:
            for name in sample.names:
                named.setdefault(name, []).append(sample)
        with self._lock:
            if self.has_exclusive:
                raise StateError("an update is open in this thread: leave its block before generating")
            self.state.check_accepts_requests()
            for adapter in {sample.prompt.adapter for sample in request.samples}:
                if adapter is not None and not adapter.loaded:
                    raise _unloaded(adapter)
            taken = [name for name in named if name in self._named]
            if taken:
                raise ValueError(f"rid {min(taken)!r} belongs to a request that is still running")
            if not request.samples:
                request.future.set_result(None)
                return
            self._live[request] = list(named)
            self._named.update(named)
            request.lock, request.on_end, request.on_enough = self._lock, self._forget, self._stop
            for name, samples in named.items() if self._doomed else ():
                if self._doomed.pop(name, 0) > time.monotonic():
                    _abort_unfinished(samples)
            if self._holds:
                self._held[request] = None
            else:
                self._arrived.append(request)
            self._changed.notify_all()

    def cancel(self, request: Request) -> None:
        """Abort a request that nobody waits for any more. Does not block."""
        if os.getpid() != self._process:  # a forked child drops its copy of a stream
            return
        with self._lock:
            if request in self._live:
                self._forget(request)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait until no step is in flight, and keep it so. One thread has it at a time; it may nest."""
        self.check_caller()
        if self.has_exclusive:
            yield
            return
        with self._lock:
            self._exclusive_waiters += 1
            try:
                self._wait_for(lambda: not self._busy and self._exclusive_owner is None)
            finally:
                self._exclusive_waiters -= 1
                self._changed.notify_all()
            self.state.check_alive()
            self._exclusive_owner = current_caller()
        try:
            with self._lock:
                self._take_in(self.replicas)
            yield
        finally:
            with self._lock:
                self._exclusive_owner = None
                self._changed.notify_all()

    @contextmanager
    def exclusive_after_drain(self) -> Iterator[None]:
        """Exclusive access once the requests so far have finished, or at once if they cannot run. Newer ones wait."""
        self.check_caller()
        if self.has_exclusive:  # nothing can finish during this thread's own exclusive access
            yield
            return

        def drained() -> bool:
            return not self.state.computes or (self.idle and not self._arrived)

        with self._lock:
            self._holds += 1
        try:
            while True:
                with self._lock:
                    self._wait_for(drained)
                with self.exclusive():
                    if drained():  # another thread may have continued a paused engine in between
                        yield
                        return
        finally:
            self._let_held_in()

    def abort_all(self, *, held: bool = True) -> None:
        """With exclusive access. Without `held`, the requests that wait for a drain are spared."""
        with self._lock:
            requests = [request for request in self._live if held or request not in self._held]
        self._abort([sample for request in requests for sample in request.samples])

    def abort(self, rid: str, within: float) -> None:
        """With exclusive access. If `rid` is not running, abort its request if that comes `within` seconds."""
        with self._lock:
            samples = self._named.get(rid, [])
            if within and not samples:
                self._doom(rid, within)
            self._take_in(self.replicas)  # it may have arrived meanwhile
        self._abort(samples)

    def _abort(self, samples: Sequence[Sample]) -> None:
        with self._lock:
            self._abort_unassigned(samples)
        for replica in self.replicas:
            replica.scheduler.abort(samples)

    def _doom(self, rid: str, seconds: float) -> None:
        now = time.monotonic()
        while self._doomed and next(iter(self._doomed.values())) < now:
            self._doomed.popitem(last=False)
        if len(self._doomed) >= MAX_EARLY_ABORTS:
            raise ValueError(f"{MAX_EARLY_ABORTS} aborted requests have yet to arrive, which is the limit")
        self._doomed[rid] = now + seconds
        self._doomed.move_to_end(rid)

    def fail_all(self, error: Exception) -> None:
        """With exclusive access."""
        with self._lock:
            self._fail_live(error)
            self._take_in(self.replicas)

    def requests_using(self, adapter: Adapter) -> list[Request]:
        with self._lock:
            return [request for request in self._live if any(s.prompt.adapter is adapter for s in request.samples)]

    def withdraw(self, adapter: Adapter) -> None:
        """With exclusive access. Fail the requests that need an adapter, now and later."""
        with self._lock:
            adapter.loaded = False
            for request in self.requests_using(adapter):
                request.fail(_unloaded(adapter))
            self._take_in(self.replicas)

    def rest(self) -> None:
        """If no request is left, wait until the loop has come to rest."""
        with self._lock:
            self._wait_for(lambda: bool(self._live) or not self._busy)

    def close(self) -> None:
        """End the threads. Calls that are still waiting raise."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self.state.close()
            self._changed.notify_all()
        if threading.current_thread() in self._threads or self.has_exclusive:
            return
        for thread in self._threads:
            while thread.is_alive() and self.state.failure is None:
                thread.join(1)
            if thread.is_alive():
                thread.join(_STUCK_SECONDS)

    def check_process(self) -> None:
        """Before any lock is taken: a fork copies those that are held, and not the threads that hold them."""
        if os.getpid() != self._process:
            raise StateError("the engine was created before this process was forked; create one in this process")

    def check_caller(self) -> None:
        self.check_process()
        if not self.takes_commands:
            raise StateError("the engine cannot be called from a logit processor, which runs inside its step")

    def _wait_for(self, condition: Callable[[], bool]) -> None:
        while not self._changed.wait_for(condition, POLL_SECONDS):
            check_interrupt()

    def _forget(self, request: Request) -> None:
        """Its samples that have not finished are aborted, wherever they are. It can be repeated if cut short."""
        names = self._live.get(request, [])
        while names:
            if names[-1] in self._named and self._named[names[-1]][0].request is request:
                del self._named[names[-1]]
            names.pop()
        if request.finished < len(request.samples):
            self._stop(request)
        self._live.pop(request, None)
        request.on_end = request.on_enough = None  # results outlive the engine, and must not keep it

    def _stop(self, request: Request) -> None:
        self._cancelled.append(request)
        self._changed.notify_all()

    def _fail_live(self, error: Exception) -> None:
        for request in list(self._live):
            request.fail(error)

    def _let_held_in(self) -> None:
        with self._lock:
            self._holds -= 1
            if not self._holds:
                held, self._held = self._held, {}
                try:
                    self.state.check_accepts_requests()
                    self._arrived += held
                except StateError as error:
                    for request in held:
                        request.fail(error)
            self._changed.notify_all()

    def _abort_unassigned(self, samples: Sequence[Sample]) -> None:
        """Those that no replica has yet."""
        _abort_unfinished([sample for sample in samples if sample.request in self._held])
        self._dispatcher.abort(samples)

    def _take_in(self, own: Sequence[Replica]) -> None:
        """`own` are the replicas that belong to this thread."""
        for request in self._arrived:
            self._dispatcher.add(request)
        self._arrived.clear()
        if self._cancelled:
            cancelled, self._cancelled = set(self._cancelled), []
            self._abort_unassigned([sample for request in cancelled for sample in request.samples])
            for replica in self.replicas:
                replica.cancelled |= cancelled
            self._changed.notify_all()
        for replica in own:
            replica.drop_cancelled()

    def _run(self, replica: Replica, started: SimpleQueue[BaseException | None]) -> None:
        try:
            with torch.inference_mode(), replica.runner.context():
                replica.runner.warm_up()
                started.put(None)
                while self._wait_for_work(replica):
                    shortage = replica.step(self._may_launch())
                    if shortage is not None:
                        with self._lock:
                            self._fail_live(shortage)
        except BaseException as error:
            started.put(error)
            self._crash(error)
        finally:
            with self._lock:
                replica.busy = False
                self._end()
            replica.runner.close()

    def _wait_for_work(self, replica: Replica) -> bool:
        """False once the engine is closed."""
        scheduler = replica.scheduler
        with self._lock:
            while True:
                if self._exclusive_owner is None:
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
        return self.state.computes and not self._exclusive_waiters

    def _crash(self, error: BaseException) -> None:
        """From any thread. Callers hear of it at once, even if a replica's thread is stuck."""
        with self._lock:
            cause = error.__cause__ if isinstance(error, ClosedError) else None  # a rank's failure, as a step met it
            self.state.fail(cause or error)
            self._end()

    def _end(self) -> None:
        self.state.close()
        try:
            self.state.check_alive()
        except StateError as error:
            self._fail_live(error)
        self._changed.notify_all()
        self.on_end()


def _abort_unfinished(samples: Sequence[Sample]) -> None:
    for sample in samples:
        if sample.finish is None:
            sample.request.abort(sample)


def _unloaded(adapter: Adapter) -> ValueError:
    return ValueError(f"the adapter {adapter.name!r} has been unloaded")
