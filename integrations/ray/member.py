"""The coordinator's end of one actor's life. However that ends, every call to the actor raises `LostError`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from integrations.ray.actor import BrokenError, EngineActor

MAX_CALLS = 1 << 20  # that an actor takes at once. Ray's default would let requests that wait keep a command out
_LOOK_SECONDS = 1.0


class LostError(Exception):
    """The actor has died, or has been given up and killed."""


class Member:
    def __init__(self, options: Mapping[str, Any], timeout: float, on_loss: Callable[[], None]) -> None:
        self._actor: Any = ray.remote(EngineActor).options(**options, max_concurrency=MAX_CALLS).remote()
        self._timeout, self._on_loss = timeout, on_loss
        self.lost: asyncio.Future[str] = asyncio.Future()  # why
        self.stats: dict[str, Any] = {}  # the latest
        self.load = 0  # samples that have been sent and have not come back
        self.receiver_info: Any = None  # what a sender must know of it
        self.group: str | None = None  # the broadcast group that it is in

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)
            ray.kill(self._actor)
            self._on_loss()

    async def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """Without `seconds`, it relies on `watch`."""
        if not self.lost.done():
            reply = asyncio.wrap_future(getattr(self._actor, method).remote(*arguments).future())
            try:
                await asyncio.wait([reply, self.lost], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    return reply.result()
                self.lose(f"it did not answer within {seconds} s")
            except RayTaskError as error:
                if not isinstance(error.cause, BrokenError):
                    raise error.cause from error
                self.lose(str(error.cause))
            except RayError as error:
                self.lose(str(error))
            finally:
                reply.cancel()
        raise LostError(self.lost.result())

    async def command(self, name: str, *arguments: Any, seconds: float | None = None) -> Any:
        return await self.call("command", name, *arguments, seconds=seconds or self._timeout)

    async def look(self) -> dict[str, Any]:
        self.stats = await self.call("stats", seconds=self._timeout)
        return self.stats

    async def watch(self) -> None:
        """Until it is lost. An engine can hang in a step while its actor answers, so steps are what counts."""
        steps, moved = None, time.monotonic()
        with suppress(LostError):
            while True:
                stats = await self.look()
                owes = stats["state"] == "ready" and not stats["updating"] and stats["running"] + stats["waiting"]
                if not owes or stats["steps"] != steps:
                    steps, moved = stats["steps"] if owes else None, time.monotonic()
                elif time.monotonic() - moved > self._timeout:
                    self.lose(f"it made no step within {self._timeout} s")
                await asyncio.wait([self.lost], timeout=_LOOK_SECONDS)
