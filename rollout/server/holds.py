"""A `with` block that a client holds open from afar. It lasts as long as a connection, so a dead client ends it."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeVar

from rollout.server.errors import NotFoundError
from rollout.server.transport import EventStream

T = TypeVar("T")


class Hold:
    """Everything in it runs on one thread, in order, as in a local block."""

    def __init__(self) -> None:
        self._thread, self._stack = ThreadPoolExecutor(1, "rollout-hold"), ExitStack()
        self.value: Any = None  # what the block gave on entry
        self.ended = asyncio.Event()
        self.last_used = time.monotonic()

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(work, *args))
        finally:
            self.last_used = time.monotonic()

    async def enter(self, block: AbstractContextManager[Any]) -> None:
        self.value = await self.run(self._stack.enter_context, block)

    async def leave(self) -> None:
        await self.run(self._stack.close)

    def drop(self) -> None:
        """Leave without waiting."""
        with suppress(RuntimeError):  # it was dropped before
            self._thread.submit(self._stack.close)
        self._thread.shutdown(wait=False)


class Holds:
    def __init__(self) -> None:
        self._open: dict[str, Hold] = {}

    def open(
        self, block: AbstractContextManager[T], describe: Callable[[T], dict[str, Any]] = lambda _: {},
        patience: float | None = None,
    ) -> EventStream:  # fmt: skip
        """A stream whose one event names the hold, once the block has been entered.

        With `patience`, the hold also ends when it has not been used for so many seconds.
        """

        async def events() -> AsyncGenerator[Any, None]:
            name, hold = secrets.token_hex(16), Hold()
            self._open[name] = hold
            try:
                await hold.enter(block)
                yield {"hold": name, **describe(hold.value)}
                while not hold.ended.is_set():
                    left = None if patience is None else hold.last_used + patience - time.monotonic()
                    if left is not None and left <= 0:
                        raise TimeoutError(f"the client did nothing for {patience:g} s")
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(hold.ended.wait(), left)
            finally:
                self._open.pop(name, None)
                hold.drop()

        return EventStream(events())

    def find(self, name: str, kind: Any = object) -> Hold:
        if (hold := self._open.get(name)) is None or not isinstance(hold.value, kind):
            raise NotFoundError("there is no such hold: it has ended or timed out, or its connection was lost")
        return hold

    async def close(self, name: str) -> None:
        """Returns when the block has been left."""
        hold = self.find(name)
        del self._open[name]
        try:
            await hold.leave()
        finally:
            hold.ended.set()

    def drop_all(self) -> None:
        """From any thread, before the engine shuts down: it would wait for an open update."""
        for hold in list(self._open.values()):
            hold.drop()
