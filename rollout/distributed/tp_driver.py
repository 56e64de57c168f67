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

from rollout.distributed.rpc import RpcCall, RpcChannel
from rollout.distributed.tp_worker import TPWorker, join_group
from rollout.distributed.worker_processes import WorkerProcesses
from rollout.errors import ClosedError
from rollout.layers.ranks import Method, P, Ranks, T
from rollout.layers.sharding import Sharded
from weight_sync.deadline import spawn
from weight_sync.manifest import Bucket
from weight_sync.transport import staging
from weight_sync.transport.broadcast import host_store
from weight_sync.transport.staging import BucketMeta

START_SECONDS = 600  # the least patience while ranks import torch and compile kernels
_BLAME_SECONDS = 1  # from a collective's error to the news of which rank has caused it
_SCATTER_BYTES = 1 << 28  # of all ranks' shards in one scatter, unless a single tensor has more


class TPDriver(Ranks):
    """Ranks that disagree on what comes next cannot be brought back in step, so any failure of one ends all."""

    def __init__(
        self,
        connections: Sequence[socket.socket],
        workers: WorkerProcesses | None,
        seconds: float,
        serve: Callable[[int, RpcCall], None] | None = None,
    ) -> None:
        """`serve` takes the calls of ranks that are a trainer's too. Only those may send more than plain values."""
        super().__init__()
        self.channels = [RpcChannel(connection, trusted=serve is not None) for connection in connections]
        self.size, self._workers = len(self.channels) + 1, workers
        self._usual_seconds, self._seconds = seconds, max(seconds, START_SECONDS)
        self.ended: futures.Future[BaseException | None] = futures.Future()  # with the failure, if there was one
        self._serve = serve
        self._deadline: float | None = None
        self._in_lockstep = False
        for rank, channel in enumerate(self.channels, 1):
            channel.listen(partial(self._hear, rank))
            channel.lost.add_done_callback(partial(self._lose, rank))
        self._watchdog = threading.Thread(target=self._watch, name="rollout-watchdog", daemon=True)
        self._watchdog.start()

    @property
    def alive(self) -> bool:
        return not self.ended.done()

    def init_group(self, device: torch.device) -> None:
        hosts = [channel.socket.getsockname()[0] for channel in self.channels]
        store = host_store(hosts, self._seconds)
        with self.lockstep(TPWorker.init_group, store.port, self.size, self._seconds):
            [self.group] = self._results([spawn(join_group, store, 0, self.size, device, hosts[-1], self._seconds)])

    def started(self) -> None:
        """From now on, the deadline is the usual one."""
        assert self.group is not None
        self._seconds = self.group.seconds = self._usual_seconds
        self.notify(TPWorker.set_timeout, self._seconds)

    def notify(self, method: Method[P, Any], /, *arguments: P.args, **options: P.kwargs) -> None:
        if not self._in_lockstep:
            with self.waiting():
                for channel in self.channels:
                    channel.notify(method.__qualname__, arguments, options)

    def call(self, method: Method[P, T], /, *arguments: P.args, **options: P.kwargs) -> list[T]:
        if self._in_lockstep:
            return []
        with self.waiting():
            replies = [channel.call(method.__qualname__, arguments, options) for channel in self.channels]
            self._wait(replies)
        return self._results(replies)

    def call_concurrently(self, method: Method[..., Any], *arguments: Any) -> list[futures.Future[Any]]:
        """From any thread, for work that runs beside the steps and has a deadline of its own."""
        self.check()
        replies = [channel.call(method.__qualname__, arguments, {}) for channel in self.channels]
        return [spawn(self._results, [reply]) for reply in replies]

    @contextmanager
    def lockstep(self, method: Method[P, Any], /, *arguments: P.args, **options: P.kwargs) -> Iterator[None]:
        self.notify(method, *arguments, **options)
        before, self._in_lockstep = self._in_lockstep, True
        try:
            with self.waiting():
                yield
        finally:
            self._in_lockstep = before

    def scatter(self, write: Callable[[Bucket], None], tensors: Sequence[Sharded]) -> None:
        group = self.group
        assert group is not None
        sizes = [staging.padded_size(each.spec.local, each.dtype) for each in tensors]
        for run in staging.split_into_buckets(sizes, _SCATTER_BYTES // self.size):
            bucket = tensors[run]
            meta = BucketMeta(
                tuple(each.name for each in bucket), tuple((each.spec.local, each.dtype) for each in bucket)
            )
            # Received, then to be sent.
            buffers = torch.empty(1 + self.size, meta.size, dtype=torch.uint8, device=group.device)
            for rank, buffer in enumerate(buffers[1:]):
                views = zip(bucket, staging.views(buffer, meta.forms), strict=True)
                pairs = [pair for each, view in views for pair in each.spec.pieces(each.tensor, view, rank, self.size)]
                staging.copy_all([shard for _, shard in pairs], [whole for whole, _ in pairs])
            self.call(TPWorker.expect, meta)
            with self.lockstep(TPWorker.receive, write.__qualname__):
                group.scatter(buffers[0], buffers[1:])
                group.synchronize()
            write(meta.open(buffers[0]))
        self.call(TPWorker.settle)

    def gather(self, own: torch.Tensor, read: Method[..., torch.Tensor], *arguments: Any) -> list[torch.Tensor]:
        sent: list[Any] = self.call(read, *arguments)  # as bytes, because only plain values are taken from a worker
        return [own, *(torch.frombuffer(bytearray(data), dtype=own.dtype).view(own.shape) for data in sent)]

    def on_failure(self, report: Callable[[BaseException], None]) -> None:
        def ended(end: futures.Future[BaseException | None]) -> None:
            failure = end.result()
            if failure is not None:
                report(failure)

        self.ended.add_done_callback(ended)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For the one thread that has the replica."""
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

    def _hear(self, rank: int, call: RpcCall) -> None:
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
        if self.group is not None:
            self.group.close()
        if self._workers is not None:
            self._workers.stop()
        self._serve = None


def _portable(error: BaseException) -> Exception:
    return ValueError(str(error)) if isinstance(error, ValueError) else RuntimeError(repr(error))
