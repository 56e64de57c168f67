"""Keeps a KeyboardInterrupt out of the engine's commands.

Python can raise one between any two bytecodes, so no `try` makes a change of state safe from it. But it is raised
only in the calling thread. So each thread that gives commands has a worker thread, which carries them out whole and
in order, while the caller waits on a queue and holds nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from weight_sync.deadline import start

T = TypeVar("T")

POLL_SECONDS = 0.05  # how often a command that waits calls `check_interrupt`

_STOP = object()  # a worker ends once its blocks have
_serving = threading.local()  # on a worker: its `caller`, and the present `job`


class _AbandonedError(Exception):
    """Ends a command's wait. Its caller has an exception of its own, and does not see this one."""


def current_caller() -> threading.Thread:
    """This thread, or the one that it works for."""
    return getattr(_serving, "caller", None) or threading.current_thread()


def check_interrupt() -> None:
    """For a command that waits, at a point where it can give up."""
    job = getattr(_serving, "job", None)
    if job is not None and job.interrupted:
        raise _AbandonedError("the call was interrupted")


@dataclass
class _Job:
    work: list[Callable[[], Any]]  # taken out when it runs, so that its arguments are free when the caller goes on
    streams: list[torch.cuda.Stream]  # the caller's, behind whose kernels the work must queue
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = field(default_factory=SimpleQueue)
    interrupted: bool = False

    def run(self) -> None:
        try:
            work = self.work.pop()
        except IndexError:  # its caller and a worker that is ending both try
            return
        try:
            with ExitStack() as stack:
                for stream in self.streams:
                    stack.enter_context(torch.cuda.stream(stream))
                outcome: tuple[Any, BaseException | None] = work(), None
        except BaseException as error:
            outcome = None, error
        del work
        self.outcome.put(outcome)
        del outcome  # or an error's traceback and this frame would keep each other


class _Worker:
    """Its thread ends when this object is dropped, as it is with the caller's thread, or after `_STOP`."""

    def __init__(self, device: torch.device) -> None:
        self.jobs: SimpleQueue[Any] = SimpleQueue()
        self.blocks: dict[object, ExitStack] = {}  # that are open, by a weak reference to what keeps each so
        self._ended = threading.Event()
        dropped = weakref.ref(self, self.jobs.put)
        arguments = self.jobs, self.blocks, dropped, self._ended, threading.current_thread(), device
        self.thread = threading.Thread(target=_serve, args=arguments, name="rollout-commands", daemon=True)

    def run(self, work: Callable[[], T]) -> T:
        job = _Job([work], _side_streams())
        try:
            result, error = self._await(job)
        except BaseException:
            job.interrupted = True
            # It may be reading the caller's tensors, so wait for it. A second interrupt ends this wait too.
            self._await(_Job([lambda: None], []))
            raise
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error  # likewise

    def _await(self, job: _Job) -> tuple[Any, BaseException | None]:
        self.jobs.put(job)
        if self._ended.is_set():
            job.run()
        return job.outcome.get()


def _serve(
    jobs: SimpleQueue[Any],
    blocks: dict[object, ExitStack],
    dropped: object,
    ended: threading.Event,
    caller: threading.Thread,
    device: torch.device,
) -> None:
    _serving.caller, stopping = caller, False
    if device.type == "cuda":
        torch.cuda.set_device(device)
    while not (ended.is_set() and jobs.empty()) and (job := jobs.get()) is not dropped:
        if isinstance(job, _Job):
            _serving.job = job
            job.run()
            _serving.job = job = None
        elif job in blocks:
            with suppress(Exception):  # nobody is left to tell
                blocks.pop(job).close()
        stopping |= job is _STOP
        if stopping and not blocks:
            ended.set()
    while blocks:
        with suppress(Exception):
            blocks.popitem()[1].close()


def _side_streams() -> list[torch.cuda.Stream]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [stream for stream in map(torch.cuda.current_stream, range(count)) if stream.cuda_stream]


class Shield:
    """The workers of one engine."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own: threading.local | None = threading.local()
        self._workers: set[weakref.ref[_Worker]] = set()  # unlike a WeakSet, it is copied in one step
        self._stopped: list[tuple[threading.Thread, dict[object, ExitStack]]] = []

    def run(self, work: Callable[[], T]) -> T:
        worker = self._worker()
        return work() if worker is None else worker.run(work)

    def block(self, manager: AbstractContextManager[Any], wrap: Callable[..., T]) -> AbstractContextManager[T]:
        """Entered and left on the worker. It gives `wrap(value, run)`, where `run` runs a function there."""
        return _Block(self._worker, manager, wrap)

    def stop(self) -> None:
        """From any thread, without waiting. Later calls run on their own threads."""
        for reference in self._workers.copy():
            worker = reference()
            if worker is not None:
                worker.jobs.put(_STOP)
                self._stopped.append((worker.thread, worker.blocks))
        self._own = None

    def join(self) -> None:
        """After `stop`."""
        for thread, blocks in self._stopped:
            if not blocks and thread.ident and thread is not threading.current_thread():
                thread.join(1)

    def _worker(self) -> _Worker | None:
        own = self._own
        if own is None or hasattr(_serving, "caller"):
            return None
        if not hasattr(own, "worker"):
            worker = _Worker(self._device)
            if not start(worker.thread):
                return None
            self._workers.add(weakref.ref(worker, self._workers.discard))
            own.worker = worker
        return own.worker


class _Exit:
    """`__exit__`, as an object that only the `with` statement holds.

    An interrupt can come before the first line of any `__exit__`, and its traceback keeps the block, as in a notebook.
    The statement drops this object however it ends, which tells the worker without running any Python.
    """

    def __get__(self, block: _Block | None, owner: type[_Block]) -> Callable[..., bool]:
        if block is None:
            return owner.leave
        leave = partial(block.leave)
        block.statement = weakref.ref(leave)
        return leave


class _Block:
    __exit__ = _Exit()

    def __init__(
        self, find_worker: Callable[[], _Worker | None], manager: AbstractContextManager[Any], wrap: Callable[..., Any]
    ) -> None:
        self._find_worker = find_worker
        self._manager = manager
        self._wrap = wrap
        self._stack = ExitStack()
        self._worker: _Worker | None = None
        self._key: object = None
        self.statement: Callable[[], object] = lambda: None

    def __enter__(self) -> Any:
        self._worker = worker = self._find_worker()
        if worker is not None:
            self._key = weakref.ref(self.statement() or self, worker.jobs.put)
            worker.blocks[self._key] = self._stack
        try:
            value = self._run(partial(self._stack.enter_context, self._manager))
            return self._wrap(value, self._run)
        except BaseException:
            self.leave(None, None, None)
            raise

    def leave(self, *exception: Any) -> bool:
        try:
            return bool(self._run(partial(self._close, *exception)))
        finally:
            if self._worker is not None and self._key not in self._worker.blocks:
                self._worker = None

    def _close(self, *exception: Any) -> bool | None:
        if self._worker is not None:
            self._worker.blocks.pop(self._key, None)
        return self._stack.__exit__(*exception)

    def _run(self, work: Callable[[], T]) -> T:
        return work() if self._worker is None else self._worker.run(work)
