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

from rollout.errors import ClosedError
from rollout.parallel.team import Team
from rollout.parallel.wire import Call, Wire
from rollout.parallel.workers import Workers
from weight_sync.broadcast import host_store
from weight_sync.deadline import spawn

START_SECONDS = 600  # the least patience while ranks import torch and compile kernels
_BLAME_SECONDS = 1  # from a collective's error to the news of which rank has caused it


class Followers:
    """Ranks that disagree on what comes next cannot be brought back in step, so any failure of one ends all."""

    def __init__(
        self, connections: Sequence[socket.socket], workers: Workers | None, seconds: float,
        serve: Callable[[int, Call], None] | None = None,
    ) -> None:  # fmt: skip
        """`serve` takes the calls of ranks that are a trainer's too. Only those may send more than plain values."""
        self.wires = [Wire(connection, trusted=serve is not None) for connection in connections]
        self.size, self._workers = len(self.wires) + 1, workers
        self._usual_seconds, self._seconds = seconds, max(seconds, START_SECONDS)
        self.ended: futures.Future[BaseException | None] = futures.Future()  # with the failure, if there was one
        self._serve = serve
        self._team: Team | None = None
        self._deadline: float | None = None
        self._in_lockstep = False
        for rank, wire in enumerate(self.wires, 1):
            wire.listen(partial(self._hear, rank))
            wire.lost.add_done_callback(partial(self._lose, rank))
        self._watchdog = threading.Thread(target=self._watch, name="rollout-watchdog", daemon=True)
        self._watchdog.start()

    @property
    def team(self) -> Team:
        assert self._team is not None
        return self._team

    def form_team(self, device: torch.device) -> None:
        hosts = [wire.socket.getsockname()[0] for wire in self.wires]
        store = host_store(hosts, self._seconds)
        with self.lockstep("form_team", store.port, self.size, self._seconds):
            [self._team] = self._results([spawn(Team, store, 0, self.size, device, hosts[-1], self._seconds)])

    def started(self) -> None:
        self._seconds = self.team.seconds = self._usual_seconds
        self.tell("started", self._seconds)

    def tell(self, name: str, *arguments: Any) -> None:
        if not self._in_lockstep:
            with self.waiting():
                for wire in self.wires:
                    wire.tell(name, *arguments)

    def ask(self, name: str, *arguments: Any) -> list[Any]:
        """Each follower's answer. An error among them is raised when all have answered, and ends nothing."""
        if self._in_lockstep:
            return []
        with self.waiting():
            replies = [wire.ask(name, *arguments) for wire in self.wires]
            self._wait(replies)
        return self._results(replies)

    def ask_aside(self, name: str, *arguments: Any) -> list[futures.Future[Any]]:
        """From any thread, for work that runs beside the steps and has a deadline of its own."""
        self.check()
        return [spawn(lambda reply: self._results([reply])[0], wire.ask(name, *arguments)) for wire in self.wires]

    @contextmanager
    def lockstep(self, name: str, *arguments: Any) -> Iterator[None]:
        """For work with collectives, which the followers do too. They need not be told of its parts."""
        self.tell(name, *arguments)
        before, self._in_lockstep = self._in_lockstep, True
        try:
            with self.waiting():
                yield
        finally:
            self._in_lockstep = before

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the one thread that has the replica. The block depends on the followers, and may not be left half way."""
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
            if (deadline := self._deadline) is not None and time.monotonic() > deadline:
                self.end(TimeoutError(f"a rank did not answer within dist_timeout, {self._seconds:g} s"))
        failure = self.ended.result()
        if failure is not None and self._workers is not None:
            self._workers.stop(0)
        # The farewell cannot get through to a rank that hangs.
        futures.wait([spawn(wire.tell, "end", failure and _portable(failure)) for wire in self.wires], 1)
        for wire in self.wires:
            wire.close()
        if self._team is not None:
            self._team.close()
        if self._workers is not None:
            self._workers.stop()
        self._serve = None


def _portable(error: BaseException) -> Exception:
    return ValueError(str(error)) if isinstance(error, ValueError) else RuntimeError(repr(error))
