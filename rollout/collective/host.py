"""Rank 0's service to the other ranks of the trainer."""

from __future__ import annotations

import asyncio
import inspect
import queue
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rollout.errors import StateError
from rollout.parallel.followers import Followers
from rollout.parallel.wire import Call
from weight_sync.deadline import spawn

T = TypeVar("T")

STREAM = Ellipsis  # stands for a stream when it is opened, and for its end after that


class Host:
    def __init__(self, followers: Followers, seconds: float) -> None:
        self._followers, self._seconds = followers, seconds
        self.engines: Sequence[Any] = ()  # views of the one engine, each with its rank's seeds
        self._arrivals = [queue.SimpleQueue[tuple[str, Future[Any]]]() for _ in followers.wires]
        self._tasks: dict[tuple[int, int], Future[Any]] = {}
        self._streams: dict[tuple[int, int], AsyncIterator[Any]] = {}
        self._leading = True  # at first, the start
        self._events = events = asyncio.new_event_loop()
        spawn(events.run_forever).add_done_callback(lambda _: events.close())
        followers.ended.add_done_callback(lambda _: events.call_soon_threadsafe(events.stop))
        followers.serve = self._serve

    def meet(self, purpose: str, work: Callable[[], T]) -> T:
        """Once every rank has come for the same `purpose`, do the work. All get its result, or its error."""
        arrivals = []
        self._leading = True
        try:
            arrivals = [self._await(rank, purpose) for rank in range(1, self._followers.size)]
            for rank, (theirs, _) in enumerate(arrivals, 1):
                if theirs != purpose:
                    raise StateError(f"rank 0 has called {purpose}, but rank {rank} {theirs}: all must give a command")
            result = work()
        except BaseException as error:
            if not arrivals or not isinstance(error, Exception):
                self._followers.end(error)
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
            self._followers.check()
            if steps != (steps := self._steps()):
                since = time.monotonic()
            if time.monotonic() - since > self._seconds:
                self._followers.end(TimeoutError(late(rank, purpose, self._seconds)))

    def _steps(self) -> int:
        return int(self.engines[0].stats()["steps"]) if self.engines else 0

    def _serve(self, rank: int, call: Call) -> None:
        if call.name == "drop":
            key = rank, call.arguments[0]
            self._streams.pop(key, None)
            if (task := self._tasks.get(key)) is not None:
                task.cancel()
            return
        reply = call.reply
        assert reply is not None
        if call.name == "meet":
            self._arrivals[rank - 1].put((call.arguments[0], reply))
        elif call.name == "pulse":
            reply.set_result(time.monotonic() if self._leading else self._steps())
        else:
            key = rank, call.arguments[0]
            work = self._next(key) if call.name == "next" else self._call(key, *call.arguments[1:])
            task = self._tasks[key] = asyncio.run_coroutine_threadsafe(work, self._events)
            task.add_done_callback(lambda _: self._pass_on(key, task, reply))

    def _pass_on(self, key: tuple[int, int], task: Future[Any], reply: Future[Any]) -> None:
        self._tasks.pop(key, None)
        if task.cancelled():
            reply.cancel()
        elif (error := task.exception()) is not None:
            reply.set_exception(error)
        else:
            reply.set_result(task.result())

    async def _call(self, key: tuple[int, int], name: str, arguments: Any, options: Any) -> Any:
        if not callable(found := getattr(self.engines[key[0]], name)):
            return found
        if not inspect.iscoroutinefunction(found):
            return await asyncio.wrap_future(spawn(lambda: found(*arguments, **options)))
        if not isinstance(result := await found(*arguments, **options), AsyncIterator):
            return result
        self._streams[key] = result
        return STREAM

    async def _next(self, key: tuple[int, int]) -> Any:
        return await anext(self._streams[key], STREAM)


def late(rank: int, purpose: str, seconds: float) -> str:
    return f"rank {rank} did not call {purpose} within dist_timeout, {seconds:g} s: all must give a command"
