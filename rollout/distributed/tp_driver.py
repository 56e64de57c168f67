"""Rank 0's hold on the other ranks: one ordered stream of plans and commands, and a deadline on every wait."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from rollout.distributed.rpc import Call, RpcChannel
from rollout.distributed.tp_group import TPGroup
from rollout.distributed.worker_processes import WorkerProcesses
from rollout.errors import ClosedError
from weight_sync.deadline import spawn
from weight_sync.transport.broadcast import host_store

START_SECONDS = 600  # the least patience while ranks import torch and compile kernels
_BLAME_SECONDS = 1  # from a collective's error to the news of which rank has caused it


class TPDriver:
    """Ranks that disagree on what comes next cannot be brought back in step, so any failure of one ends all."""

    def __init__(
        self,
        connections: Sequence[socket.socket],
        workers: WorkerProcesses | None,
        seconds: float,
        serve: Callable[[int, Call], None] | None = None,
    ) -> None:
        """`serve` takes the calls of ranks that are a trainer's too. Only those may send more than plain values."""
        self.channels = [RpcChannel(connection, trusted=serve is not None) for connection in connections]
        self.size, self._workers = len(self.channels) + 1, workers
        self._usual_seconds, self._seconds = seconds, max(seconds, START_SECONDS)
        self.ended: futures.Future[BaseException | None] = futures.Future()  # with the failure, if there was one
        self._serve = serve
        self._tp_group: TPGroup | None = None
        self._deadline: float | None = None
        self._in_lockstep = False
        for rank, channel in enumerate(self.channels, 1):
            channel.listen(partial(self._hear, rank))
            channel.lost.add_done_callback(partial(self._lose, rank))
        self._watchdog = threading.Thread(target=self._watch, name="rollout-watchdog", daemon=True)
        self._watchdog.start()

    @property
    def tp_group(self) -> TPGroup:
        assert self._tp_group is not None
        return self._tp_group

    def init_tp_group(self, device: torch.device) -> None:
        hosts = [channel.socket.getsockname()[0] for channel in self.channels]
        store = host_store(hosts, self._seconds)
        with self.lockstep("init_tp_group", store.port, self.size, self._seconds):
            [self._tp_group] = self._results([spawn(TPGroup, store, 0, self.size, device, hosts[-1], self._seconds)])

    def started(self) -> None:
        self._seconds = self.tp_group.seconds = self._usual_seconds
        self.notify("started", self._seconds)

    def notify(self, name: str, *arguments: Any) -> None:
        if not self._in_lockstep:
            with self.waiting():
                for channel in self.channels:
                    channel.notify(name, *arguments)

    def call(self, name: str, *arguments: Any) -> list[Any]:
        """Each worker's answer. An error among them is raised when all have answered, and ends nothing."""
        if self._in_lockstep:
            return []
        with self.waiting():
            replies = [channel.call(name, *arguments) for channel in self.channels]
            self._wait(replies)
        return self._results(replies)

    def call_concurrently(self, name: str, *arguments: Any) -> list[futures.Future[Any]]:
        """From any thread, for work that runs beside the steps and has a deadline of its own."""
        self.check()
        return [
            spawn(lambda reply: self._results([reply])[0], channel.call(name, *arguments)) for channel in self.channels
        ]

    @contextmanager
    def lockstep(self, name: str, *arguments: Any) -> Iterator[None]:
        """For work with collectives, which the workers do too. They need not be told of its parts."""
        self.notify(name, *arguments)
        before, self._in_lockstep = self._in_lockstep, True
        try:
            with self.waiting():
                yield
        finally:
            self._in_lockstep = before

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the one thread that has the replica. The block depends on the workers, and may not be left half way."""
        self.check()
        before, self._deadline = self._deadline, time.monotonic() + self._seconds
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                futures.wait([self.ended], _BLAME_SECONDS)
            self.end(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._deadline = before
        self.check()  # a collective that was aborted can seem to have finished

    def check(self) -> None:
        if self.ended.done():
            failure = self.ended.result()
            how = "is shut down" if failure is None else f"has failed ({failure!r})"
            raise ClosedError(f"the engine {how}; create a new one") from failure

    def end(self, failure: BaseException | None = None) -> None:
        with suppress(futures.InvalidStateError):
            self.ended.set_result(failure)

    def close(self, failure: BaseException | None = None) -> None:
        self.end(failure)
        if threading.current_thread() is not self._watchdog:
            self._watchdog.join()

    def _wait(self, work: Sequence[futures.Future[Any]]) -> None:
        for future in work:
            futures.wait([future, self.ended], return_when=futures.FIRST_COMPLETED)
        self.check()

    def _results(self, work: Sequence[futures.Future[Any]]) -> list[Any]:
        self._wait(work)
        return [future.result() for future in work]

    def _hear(self, rank: int, call: Call) -> None:
        if call.name == "failed":
            self.end(RuntimeError(f"rank {rank}: {call.arguments[0]}"))
        elif (serve := self._serve) is not None:
            serve(rank, call)

    def _lose(self, rank: int, _: object) -> None:
        self.end(ConnectionError(f"rank {rank} has died, or its connection was lost"))

    def _watch(self) -> None:
        while not futures.wait([self.ended], 0.1).done:
            deadline = self._deadline
            if deadline is not None and time.monotonic() > deadline:
                self.end(TimeoutError(f"a rank did not answer within dist_timeout, {self._seconds:g} s"))
        failure = self.ended.result()
        if failure is not None and self._workers is not None:
            self._workers.stop(0)
        # The farewell cannot get through to a rank that hangs.
        futures.wait([spawn(channel.notify, "end", failure and _portable(failure)) for channel in self.channels], 1)
        for channel in self.channels:
            channel.close()
        if self._tp_group is not None:
            self._tp_group.close()
        if self._workers is not None:
            self._workers.stop()
        self._serve = None


def _portable(error: BaseException) -> Exception:
    return ValueError(str(error)) if isinstance(error, ValueError) else RuntimeError(repr(error))
