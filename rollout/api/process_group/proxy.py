"""The calls of a rank other than 0, which rank 0 carries out."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

from rollout.api.backend import Call, StreamedCall
from rollout.api.process_group.service import late
from rollout.distributed.rpc import RpcChannel
from rollout.distributed.tp_worker import TPWorker
from rollout.errors import ClosedError, StateError
from weight_sync.deadline import spawn

T = TypeVar("T")

_PULSE_SECONDS = 0.5


class RankProxy:
    def __init__(self, channel: RpcChannel, worker: TPWorker, seconds: float) -> None:
        self._channel, self._worker, self._seconds = channel, worker, seconds
        self._keys, self._process = itertools.count(), os.getpid()
        self._drops: set[futures.Future[None]] = set()  # on their way out
        self._pending: set[futures.Future[Any]] = set()
        self._collective: str | None = None
        spawn(self._watch)

    def collective_call(self, purpose: str, work: Callable[[], T]) -> T:
        """As `RankService.collective_call`, whose `work` is the one that is done."""
        self._collective = purpose
        try:
            result: T = self._ask("collective_call", purpose).result()
            return result
        except BaseException as error:
            if not isinstance(error, Exception):  # rank 0 will count on this rank's having heard
                self._give_up(RuntimeError(f"{purpose} was interrupted"))
            raise
        finally:
            self._collective = None

    @cached_property
    def tokenizer(self) -> Any | None:
        """A copy of rank 0's."""
        return self._ask("tokenizer", next(self._keys)).result()

    def submit(self, call: Call) -> Any:
        with self._dropping(key := next(self._keys)):
            return self._ask("submit", key, call).result()

    async def async_submit(self, call: Call) -> Any:
        with self._dropping(key := next(self._keys)):
            return await asyncio.wrap_future(self._ask("submit", key, call))

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        def follow() -> Iterator[Any]:
            with self._dropping(key := next(self._keys)):
                yield self._ask("stream", key, call).result()  # taken below: only a started generator cleans up
                while (item := self._ask("next", key).result()) is not None:
                    yield item

        followed = follow()
        next(followed)
        return followed

    async def async_stream(self, call: StreamedCall) -> AsyncIterator[Any]:
        async def follow() -> AsyncIterator[Any]:
            with self._dropping(key := next(self._keys)):
                yield await asyncio.wrap_future(self._ask("stream", key, call))
                while (item := await asyncio.wrap_future(self._ask("next", key))) is not None:
                    yield item

        followed = follow()
        await anext(followed)
        return followed

    def command(self, name: str, /, **arguments: Any) -> Any:
        return self._ask("command", next(self._keys), name, arguments).result()

    @contextmanager
    def _dropping(self, key: int) -> Iterator[None]:
        """However the caller stops waiting, its samples stop too."""
        try:
            yield
        except BaseException:
            if os.getpid() == self._process:  # on a thread: the garbage collector may call while this one is sending
                self._drops.add(drop := spawn(self._channel.notify, "drop", key))
                drop.add_done_callback(self._drops.discard)
            raise

    def _ask(self, name: str, *arguments: Any) -> futures.Future[Any]:
        if os.getpid() != self._process:
            raise StateError("the engine was created before this process was forked; create one in this process")
        futures.wait(self._drops.copy(), self._seconds)
        try:
            reply = self._channel.call(name, *arguments)
        except Exception as error:
            raise ValueError(f"the arguments go to rank 0, so they must be fit to pickle: {error}") from error
        self._pending.add(reply)
        reply.add_done_callback(self._pending.discard)
        if self._worker.ended.done():
            self._fail_pending()
        return reply

    def _watch(self) -> None:
        """While calls wait, rank 0 must answer. While a collective call waits, it must also get on with something."""
        ended = self._worker.ended
        last = None
        since = time.monotonic()
        while not futures.wait([ended], _PULSE_SECONDS).done:
            if not self._pending:
                since = time.monotonic()
                continue
            pulse = self._channel.call("pulse")  # if rank 0 reads nothing, the socket's own timeout ends the sending
            if not futures.wait([pulse, ended], self._seconds, futures.FIRST_COMPLETED).done:
                self._give_up(TimeoutError(f"rank 0 did not answer within dist_timeout, {self._seconds:g} s"))
            elif pulse.done():
                collective = self._collective
                if collective is None or last != (last := pulse.result()):
                    since = time.monotonic()
                elif time.monotonic() - since > self._seconds:
                    self._give_up(TimeoutError(late(0, collective, self._seconds)))
        self._fail_pending()

    def _give_up(self, error: Exception) -> None:
        futures.wait([spawn(self._channel.notify, "failed", str(error))], 1)
        self._worker.end(error)

    def _fail_pending(self) -> None:
        failure = self._worker.ended.result()
        error: Exception = ClosedError(
            f"the engine {'is shut down' if failure is None else f'has failed ({failure!r})'}; create a new one"
        )
        for reply in list(self._pending):
            with suppress(futures.InvalidStateError):  # a ValueError is rank 0's refusal of the model
                reply.set_exception(failure if isinstance(failure, ValueError) else error)
