"""A rank other than 0. It holds a shard of the model, and does what it is told, in order."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Store, TCPStore

from rollout.common.step import BatchLimits
from rollout.distributed import rendezvous
from rollout.distributed.rpc import RpcCall, RpcChannel
from rollout.distributed.update_groups import UpdateGroups
from rollout.errors import OutOfMemoryError
from rollout.layers.cache_spec import CacheSpec
from rollout.layers.lora import Adapters, StagedLoRA
from rollout.layers.ranks import Ranks
from rollout.models.decoder import Decoder
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from rollout.runner.cache import Caches
from rollout.runner.runner import Runner
from weight_sync.deadline import spawn
from weight_sync.transport.communicator import Communicator
from weight_sync.transport.staging import BucketMeta

_STUCK_SECONDS = 15


class TPWorker:
    """A call names a class and its method, and goes to this rank's object of that class."""

    def __init__(self, channel: RpcChannel, rank: int, device: torch.device) -> None:
        self._channel, self._rank, self._device = channel, rank, device
        self._calls: queue.SimpleQueue[RpcCall | None] = queue.SimpleQueue()
        self._ranks = Ranks()
        self.weights: Weights | None = None
        self.runner: Runner | None = None
        self._update_groups: UpdateGroups | None = None
        self._parts: dict[str, object] = {}  # by the names of their classes
        self.ended: Future[Exception | None] = Future()  # with the failure, if there was one
        self.ended.add_done_callback(lambda _: self._calls.put(None))
        channel.lost.add_done_callback(
            lambda _: self.end(ConnectionError("rank 0 has died, or its connection was lost"))
        )
        channel.listen(self._hear)

    def run(self) -> None:
        try:
            with torch.inference_mode():
                while (call := self._calls.get()) is not None and not self.ended.done():
                    if call.reply is None:
                        self._do(call)
                    else:
                        _answer(call.reply, self._do, call)
        except Exception as error:
            if not self.ended.done():
                self._channel.notify("failed", "".join(traceback.format_exception(error)))
            self.end(error)

    def end(self, failure: Exception | None) -> None:
        with suppress(InvalidStateError):
            self.ended.set_result(failure)

    def start(self) -> Future[None]:
        """In a process that lives on: run on a thread, and free everything after the end."""

        def clean_up(failure: Exception | None) -> None:
            self._channel.close()
            if self._update_groups is not None:
                self._update_groups.close()
            if failure is not None and self._ranks.group is not None:  # the thread may be waiting for the others
                self._ranks.group.close()
            running.result()
            for part in (self.runner or self.weights, None if failure else self._ranks.group):
                if part is not None:
                    part.close()

        running = spawn(self.run)
        return spawn(lambda: clean_up(self.ended.result()))

    def close(self, cleaning: Future[None]) -> None:
        """`cleaning` is what `start` gave."""
        self.end(None)
        wait([cleaning], _STUCK_SECONDS)

    def _hear(self, call: RpcCall) -> None:
        if call.name == "end":
            self.end(*call.arguments)
        elif call.name.startswith("UpdateGroups.") and call.reply is not None:
            spawn(_answer, call.reply, self._do_in_group, call)  # it waits for a trainer, and the steps go on
        else:
            self._calls.put(call)

    def _find(self, qualname: str) -> tuple[object, Callable[..., Any]]:
        kind, name = qualname.split(".")
        part = self if kind == "TPWorker" else self._parts[kind]
        return part, getattr(part, name)

    def _do(self, call: RpcCall) -> Any:
        part, method = self._find(call.name)
        arguments, options = call.arguments
        if self.runner is not None and isinstance(part, Runner | Decoder):
            with self.runner.context():
                return method(*arguments, **options)
        if isinstance(part, Weights | Adapters | StagedLoRA):
            self.settle()
        result = method(*arguments, **options)
        if isinstance(result, StagedLoRA):
            self._keep(result)
            return None
        return _to_bytes(result) if isinstance(result, torch.Tensor) else result

    def _do_in_group(self, call: RpcCall) -> None:
        """What it receives is dropped: this rank's shards come from rank 0."""
        _, method = self._find(call.name)
        method(*call.arguments[0])

    def _keep(self, *parts: object) -> None:
        self._parts.update({type(part).__name__: part for part in parts})

    # What rank 0 calls on the worker itself

    def init_group(self, port: int, size: int, seconds: float) -> None:
        driver_host = self._channel.socket.getpeername()[0]
        own_host = self._channel.socket.getsockname()[0]
        store = TCPStore(driver_host, port, None, False, timedelta(seconds=seconds))
        self._ranks = Ranks(join_group(store, self._rank, size, self._device, own_host, seconds))

    def create_weights(self, spec: ModelSpec, dtype: torch.dtype, tied: bool) -> None:
        self.weights = Weights(spec, dtype, tied, self._device, self._ranks)
        self._keep(self.weights, self.weights.adapters)

    def create_caches(
        self, paged: Sequence[CacheSpec], recurrent: Sequence[CacheSpec], page_size: int, **budget: Any
    ) -> list[int]:
        """Returns the most pages of each."""
        assert self.weights is not None
        self.caches = Caches.create(paged, recurrent, page_size, self.weights, **budget)
        self._keep(*self.caches.present)
        return [cache.max_pages for cache in self.caches.present]

    def create_runner(self, limits: BatchLimits, backend: str, **options: bool) -> None:
        assert self.weights is not None
        self.runner = Runner(self.weights, None, self.caches, limits, backend, **options)
        self._keep(self.runner, self.runner.network)

    def create_update_groups(self, seconds: float, first_rank: int) -> None:
        self._update_groups = UpdateGroups(self._device, seconds, first_rank + self._rank)
        self._keep(self._update_groups)

    def set_timeout(self, seconds: float) -> None:
        assert self._ranks.group is not None
        self._ranks.group.seconds = seconds

    def expect(self, meta: BucketMeta) -> None:
        """Apart from `receive`, so that a shortage of memory is an error that ends nothing."""
        self._expected = meta, torch.empty(meta.size, dtype=torch.uint8, device=self._device)

    def receive(self, write: str) -> None:
        """This rank's part in a scatter."""
        meta, buffer = self._expected
        del self._expected
        assert self._ranks.group is not None
        self.settle()
        self._ranks.group.scatter(buffer, buffer)
        _, method = self._find(write)
        method(meta.open(buffer))

    def settle(self) -> None:
        """Rank 0 has seen its own steps end, but ours may lag. The answer means that all before it has been done."""
        if self.runner is not None:
            self.runner.settle()


def join_group(store: Store, rank: int, size: int, device: torch.device, host: str, seconds: float) -> Communicator:
    """Returns when all ranks have joined."""
    group = Communicator(store, "rollout_tp", rank, size, device, seconds, host)
    group.connect()
    # NCCL connects at the first call of each kind, and a peer that dies then can be waited for in vain.
    probe = torch.zeros(size + 1, 1, device=device)
    group.all_reduce(probe)
    group.broadcast(probe)
    group.gather(probe[0], probe[1:])
    group.scatter(probe[0], probe[1:])
    group.synchronize()
    return group


def _answer(reply: Future[Any], work: Callable[..., Any], *arguments: Any) -> None:
    """Rank 0 takes only errors of Python's and of ours."""
    try:
        reply.set_result(work(*arguments))
    except Exception as error:
        known = type(error).__module__ in ("builtins", "rollout.errors")
        kind = OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else RuntimeError
        reply.set_exception(error if known else kind(str(error)))


def _to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().flatten().view(torch.uint8).numpy().tobytes()


def main(invitation: list[Any], rank: int, device: str, owner: int, threads: int) -> None:
    """A worker's process. It ends without cleaning up, which could wait for a rank that has gone."""

    def follow_owner() -> None:  # whose forked children would hold its end of the channel open
        while os.getppid() == owner:
            time.sleep(0.2)
        os._exit(1)

    def leave(failure: Exception | None) -> None:
        with leaving:  # which is never given back: two threads can get here, and one says why
            with suppress(OSError):
                if failure is not None:
                    print(f"rollout: rank {rank} ends: {failure}", file=sys.stderr, flush=True)
            os._exit(failure is not None)

    leaving = threading.Lock()
    spawn(follow_owner)
    torch.set_num_threads(threads)
    try:
        channel = RpcChannel(rendezvous.connect(rendezvous.Invitation(*invitation), rank), trusted=True)
    except (ValueError, OSError) as error:
        leave(error)
    worker = TPWorker(channel, rank, torch.device(device))
    worker.ended.add_done_callback(lambda ended: leave(ended.result()))  # this thread may be stuck in a collective
    worker.run()
    leave(worker.ended.result())
