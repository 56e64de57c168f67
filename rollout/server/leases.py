"""A `with` block that a client holds open from afar. It lasts as long as a connection, so a dead client ends it."""

from __future__ import annotations

import asyncio
import queue
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from rollout.server.errors import BusyError, NotFoundError
from rollout.server.threads import call_clearing_frames
from rollout.server.transport import EventStream
from weight_sync.deadline import spawn

T = TypeVar("T")
_LEAVE_SECONDS = 3
_MAX_LEASES = 4096  # each has a thread
_GONE = "there is no such hold: it has ended or timed out, or its connection was lost"


class Lease:
    """Everything in it runs on one thread, in order, as in a local block."""

    def __init__(self, interrupt: Callable[[], None] | None) -> None:
        self._stack, self._interrupt = ExitStack(), interrupt
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock, self._dropped = threading.Lock(), False
        self._running, self._last_used = 0, time.monotonic()
        self.value: Any = None  # what the block gave on entry
        self.ended = asyncio.Event()
        # No executor: Python waits for those at exit, and this thread may be waiting for a client that has died.
        self.thread = threading.Thread(target=self._work, name="rollout-hold", daemon=True)
        self.thread.start()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._running else time.monotonic() - self._last_used

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._dropped:
                raise NotFoundError(_GONE)
            self._jobs.put(partial(_settle, future, partial(work, *args)))
        self._running += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._running, self._last_used = self._running - 1, time.monotonic()

    async def enter(self, block: AbstractContextManager[Any]) -> None:
        self.value = await self.run(self._stack.enter_context, block)
        self._interrupt = None

    async def leave(self) -> None:
        await self.run(self._stack.close)

    def drop(self) -> None:
        """Leave without waiting."""
        with self._lock:
            self._dropped = True
            self._jobs.put(None)
        interrupt = self._interrupt
        if interrupt is not None:
            spawn(interrupt)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job
        with suppress(Exception):  # nobody is left to tell
            self._stack.close()


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(call_clearing_frames(work))
    except BaseException as error:
        future.set_exception(error)


class Leases:
    def __init__(self) -> None:
        self._open: dict[str, Lease] = {}

    def open(
        self,
        block: AbstractContextManager[T],
        describe: Callable[[T], dict[str, Any]] = lambda _: {},
        timeout: float | None = None,
        interrupt: Callable[[], None] | None = None,
    ) -> EventStream:
        """A stream whose one event names the lease, once the block has been entered.

        With `timeout`, the lease also ends when it has not been used for so many seconds. `interrupt` is called
        if it ends while the block is still being entered.
        """

        async def events() -> AsyncGenerator[Any, None]:
            if len(self._open) >= _MAX_LEASES:
                raise BusyError(f"{_MAX_LEASES} blocks, links and pushes are open, which is the most; try again later")
            name, lease = secrets.token_hex(16), Lease(interrupt)
            self._open[name] = lease
            try:
                await lease.enter(block)
                yield {"hold": name, **describe(lease.value)}
                while not lease.ended.is_set():
                    left = None if timeout is None else timeout - lease.idle_seconds
                    if left is not None and left <= 0:
                        raise TimeoutError(f"the client did nothing for {timeout:g} s")
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(lease.ended.wait(), left)
            finally:
                self._open.pop(name, None)
                lease.drop()

        return EventStream(events())

    def find(self, name: str, kind: Any = object) -> Lease:
        lease = self._open.get(name)
        if lease is None or not isinstance(lease.value, kind):
            raise NotFoundError(_GONE)
        return lease

    def names(self, kind: Any) -> list[str]:
        return [name for name, lease in self._open.items() if isinstance(lease.value, kind)]

    async def close(self, name: str) -> None:
        """Returns when the block has been left."""
        lease = self.find(name)
        del self._open[name]
        try:
            await lease.leave()
        finally:
            lease.ended.set()

    def drop_all(self) -> None:
        """From any thread, before the engine shuts down: it would wait for an open update."""
        leases, deadline = list(self._open.values()), time.monotonic() + _LEAVE_SECONDS
        for lease in leases:
            lease.drop()
        for lease in leases:  # a thread that is still freeing a group at exit aborts the process
            lease.thread.join(max(0, deadline - time.monotonic()))
