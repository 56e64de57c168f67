"""A `with` block that a client holds open from afar. It lasts as long as a connection, so a dead client ends it."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from rollout.server.errors import NotFoundError
from rollout.server.transport import EventStream

T = TypeVar("T")


class Hold:
    """Everything in it runs on one thread, in order, as in a local block."""

    def __init__(self) -> None:
        self._thread, self._stack = ThreadPoolExecutor(1, "rollout-hold"), ExitStack()
        self.ended = asyncio.Event()

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(work, *args))

    async def enter(self, block: AbstractContextManager[T]) -> T:
        return await self.run(self._stack.enter_context, block)

    async def leave(self) -> None:
        await self.run(self._stack.close)

    def drop(self) -> None:
        """Leave without waiting."""
        self._thread.submit(self._stack.close)
        self._thread.shutdown(wait=False)


class Holds:
    def __init__(self) -> None:
        self._open: dict[str, Hold] = {}

    def open(self, block: AbstractContextManager[Any]) -> EventStream:
        """A stream whose one event names the hold, once the block has been entered."""

        async def events() -> AsyncGenerator[Any, None]:
            name, hold = secrets.token_hex(16), Hold()
            try:
                await hold.enter(block)
                self._open[name] = hold
                yield {"hold": name}
                await hold.ended.wait()
            finally:
                self._open.pop(name, None)
                hold.drop()

        return EventStream(events())

    async def close(self, name: str) -> None:
        """Returns when the block has been left."""
        if (hold := self._open.pop(name, None)) is None:
            raise NotFoundError("there is no such hold: it has ended, or its connection was lost")
        try:
            await hold.leave()
        finally:
            hold.ended.set()
