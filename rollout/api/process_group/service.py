"""Rank 0's service to the other ranks of the trainer."""

from __future__ import annotations

import asyncio
import queue
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

from rollout.api.local import LocalBackend
from rollout.distributed.rpc import RpcCall
from rollout.distributed.tp_driver import TPDriver
from rollout.errors import StateError
from weight_sync.deadline import spawn

T = TypeVar("T")
Key = tuple[int, int]  # a rank, and its number for one of its calls


class RankService:
    def __init__(self, connections: Sequence[socket.socket], seconds: float) -> None:
        self._seconds = seconds
        self.backends: Sequence[LocalBackend] = ()  # on the one core, each with its rank's seeds
        self._arrivals = [queue.SimpleQueue[tuple[str, Future[Any]]]() for _ in connections]
        self._leading = True  # at first, the start
        self._events = asyncio.new_event_loop()  # to which the next three belong
        self._calls: asyncio.Queue[tuple[int, RpcCall] | None] = asyncio.Queue()
        self._tasks: dict[Key, asyncio.Task[Any]] = {}
        self._streams: dict[Key, Any] = {}
        self.driver = TPDriver(connections, None, seconds, self._hear)
        self.driver.ended.add_done_callback(lambda _: self._post(None))
        spawn(self._run)

    def collective_call(self, purpose: str, work: Callable[[], T]) -> T:
        """Once every rank has come for the same `purpose`, do the work. All get its result, or its error."""
        arrivals = []
        self._leading = True
        try:
            arrivals = [self._await(rank, purpose) for rank in range(1, self.driver.size)]
            for rank, (theirs, _) in enumerate(arrivals, 1):
                if theirs != purpose:
                    raise StateError(f"rank 0 has called {purpose}, but rank {rank} {theirs}: all must give a command")
            result = work()
        except BaseException as error:
            if not arrivals or not isinstance(error, Exception):
                self.driver.end(error)
            else:
                for _, reply in arrivals:
                    reply.set_exception(error)
            raise
        finally:
            self._leading = False
        for _, reply in arrivals:
            reply.set_result(result)
        return result

    def _await(self, rank: int, purpose: str) -> tuple[str, Future[Any]]:
        """A rank may be late because it is generating, so only time without a step counts."""
        steps, since = self._steps(), time.monotonic()
        while True:
            with suppress(queue.Empty):
                return self._arrivals[rank - 1].get(timeout=0.1)
            self.driver.check()
            if steps != (steps := self._steps()):
                since = time.monotonic()
            if time.monotonic() - since > self._seconds:
                self.driver.end(TimeoutError(late(rank, purpose, self._seconds)))

    def _steps(self) -> int:
        """Not from `stats`, whose lock may be held by a thread that waits for the channel's."""
        return self.backends[0].loop.replicas[0].scheduler.counters.steps if self.backends else 0

    def _hear(self, rank: int, call: RpcCall) -> None:
        if call.name == "pulse" and call.reply is not None:
            call.reply.set_result(time.monotonic() if self._leading else self._steps())
        else:
            self._post((rank, call))

    def _post(self, entry: tuple[int, RpcCall] | None) -> None:
        with suppress(RuntimeError):  # the engine has ended, as the caller will hear
            self._events.call_soon_threadsafe(self._calls.put_nowait, entry)

    def _run(self) -> None:
        with closing(self._events):
            self._events.run_until_complete(self._attend())

    async def _attend(self) -> None:
        """In order, so that what a rank has dropped is cancelled before its next call or command begins."""
        while (entry := await self._calls.get()) is not None:
            rank, (name, (subject, *arguments), reply) = entry
            key = rank, subject
            if reply is None:
                await self._drop(key)
            elif name == "collective_call":
                self._arrivals[rank - 1].put((subject, reply))
            else:
                self._tasks[key] = asyncio.create_task(self._serve(key, name, *arguments))
                self._tasks[key].add_done_callback(partial(self._pass_on, key, reply))
        for key in [*self._tasks, *self._streams]:
            await self._drop(key)

    async def _drop(self, key: Key) -> None:
        task = self._tasks.get(key)
        if task is not None:
            task.cancel()
            await asyncio.wait([task])
        stream = self._streams.pop(key, None)
        if stream is not None:
            await stream.aclose()

    def _pass_on(self, key: Key, reply: Future[Any], task: asyncio.Task[Any]) -> None:
        del self._tasks[key]
        if task.cancelled():
            if not self.driver.ended.done():  # or the rank would hear this in place of the cause
                reply.cancel()
        elif (error := task.exception()) is not None:
            reply.set_exception(error)
        else:
            reply.set_result(task.result())

    async def _serve(self, key: Key, name: str, *arguments: Any) -> Any:
        """Even a caller that blocks is served by the async methods, because those can be cancelled."""
        backend = self.backends[key[0]]
        match name:
            case "submit":
                return await backend.async_submit(*arguments)
            case "stream":
                self._streams[key] = await backend.async_stream(*arguments)
            case "next":
                item = await anext(self._streams[key], None)
                if item is None:
                    del self._streams[key]
                return item
            case "command":
                command, options = arguments
                return await asyncio.wrap_future(spawn(partial(backend.command, command, **options)))
            case "tokenizer":
                return backend.tokenizer
        return None


def late(rank: int, purpose: str, seconds: float) -> str:
    return f"rank {rank} did not call {purpose} within dist_timeout, {seconds:g} s: all must give a command"
