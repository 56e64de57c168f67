"""A rank other than 0. It holds a shard of the model, and does what it is told, in order."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from rollout.common.step import BatchLimits
from rollout.distributed import rendezvous
from rollout.distributed.rpc import Call, RpcChannel
from rollout.distributed.tp_group import TPGroup
from rollout.distributed.tp_runner import TPWorkerRunner
from rollout.distributed.update_groups import UpdateGroups
from rollout.errors import OutOfMemoryError
from rollout.layers.cache_spec import AttentionShape
from rollout.layers.lora import StagedLoRA
from rollout.models.parameters import Weights
from rollout.models.spec import ModelSpec
from rollout.runner.cache import KVCache
from weight_sync.deadline import spawn
from weight_sync.manifest import Manifest
from weight_sync.transport import staging

_STUCK_SECONDS = 15
_STEPS = ("warm_up", "wake", "forget_lora_blocks", "admit", "step", "logits")  # the runner's own


class TPWorker:
    def __init__(self, channel: RpcChannel, rank: int, device: torch.device) -> None:
        self._channel, self._rank, self._device = channel, rank, device
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._tp_group: TPGroup | None = None
        self._weights: Weights | None = None
        self._runner: TPWorkerRunner | None = None
        self._groups: UpdateGroups | None = None
        self._staged: StagedLoRA | None = None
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
            if self._groups is not None:
                self._groups.close()
            if failure is not None and self._tp_group is not None:  # the thread may be waiting for the others
                self._tp_group.close()
            running.result()
            for part in (self._runner or self._weights, None if failure else self._tp_group):
                if part is not None:
                    part.close()

        running = spawn(self.run)
        return spawn(lambda: clean_up(self.ended.result()))

    def close(self, cleaning: Future[None]) -> None:
        """`cleaning` is what `start` gave."""
        self.end(None)
        wait([cleaning], _STUCK_SECONDS)

    def _hear(self, call: Call) -> None:
        if call.name == "end":
            self.end(*call.arguments)
        elif call.name == "groups" and call.reply is not None:  # these wait for a trainer, and the steps go on
            spawn(_answer, call.reply, self._do_in_groups, *call.arguments)
        else:
            self._calls.put(call)

    def _do(self, call: Call) -> Any:
        if call.name not in _STEPS:
            return getattr(self, f"_on_{call.name}")(*call.arguments)
        assert self._runner is not None
        with self._runner.context():
            return getattr(self._runner, call.name)(*call.arguments)

    def _do_in_groups(self, seconds: float, offset: int, method: str, *arguments: Any) -> None:
        self._groups = self._groups or UpdateGroups(self._device, seconds, offset + self._rank)
        getattr(self._groups, method)(*arguments)

    @property
    def _idle_weights(self) -> Weights:
        """Rank 0 has seen its own steps end, but ours may lag."""
        assert self._weights is not None
        if self._runner is not None:
            self._runner.settle()
        return self._weights

    # Starting

    def _on_init_tp_group(self, port: int, size: int, seconds: float) -> None:
        driver_host = self._channel.socket.getpeername()[0]
        own = self._channel.socket.getsockname()[0]
        store = TCPStore(driver_host, port, None, False, timedelta(seconds=seconds))
        self._tp_group = TPGroup(store, self._rank, size, self._device, own, seconds)

    def _on_lay_out_weights(self, spec: ModelSpec, dtype: torch.dtype, tied: bool) -> list[str]:
        self._weights = Weights(spec, dtype, self._device, tied)
        return self._weights.all_names

    def _on_lay_out_cache(self, shape: AttentionShape, page_size: int, dtype: torch.dtype, options: Any) -> int:
        self._cache = KVCache(shape, page_size, dtype, self._device, **options)
        return self._cache.max_pages

    def _on_lay_out_runner(self, limits: BatchLimits, backend: str, vocab_size: int, options: dict[str, Any]) -> None:
        assert self._tp_group is not None
        parts = self._weights, None, self._cache, limits, backend
        self._runner = TPWorkerRunner(self._tp_group, *parts, vocab_size=vocab_size, **options)

    def _on_started(self, seconds: float) -> None:
        assert self._tp_group is not None
        self._tp_group.seconds = seconds

    # Memory

    def _on_grow(self, pages: int) -> int:
        return self._cache.grow(pages)

    def _on_release(self, cache: bool) -> int:
        assert self._runner is not None
        freed = self._runner.release(cache=cache)
        if self._device.type == "cuda" and cache:
            torch.cuda.empty_cache()
        return freed

    def _on_weights(self, method: str, *arguments: bool) -> Any:
        return getattr(self._idle_weights, method)(*arguments)

    # Updates

    def _on_alloc_recv_buffer(self, size: int) -> None:
        self._recv_buffer = torch.empty(size, dtype=torch.uint8, device=self._device)

    def _on_receive(self, command: str, names: list[str], forms: list[staging.TensorSpec]) -> None:
        buffer, weights = vars(self).pop("_recv_buffer"), self._idle_weights
        target = weights if command == "write" else self._staged
        assert self._tp_group is not None
        assert target is not None
        self._tp_group.scatter(buffer, buffer)
        target.write(list(zip(names, staging.views(buffer, forms), strict=True)))

    def _on_settle(self) -> None:
        """Its answer means that all before it has been done."""

    def _on_read(self, name: str) -> bytes:
        return _to_bytes(self._idle_weights.read(name))

    def _on_stage_lora(self, manifest: Manifest) -> None:
        self._staged = self._idle_weights.adapters.stage(manifest, self._idle_weights.own_name)

    def _on_check_lora(self) -> None:
        assert self._staged is not None
        self._staged.check()

    def _on_prepare_lora(self) -> None:
        assert self._staged is not None
        self._idle_weights.adapters.prepare(self._staged)

    def _on_install(self) -> None:
        assert self._staged is not None
        self._idle_weights.adapters.install(self._staged)

    def _on_discard_lora(self) -> None:
        self._staged = None

    def _on_remove(self, name: str) -> None:
        self._idle_weights.adapters.remove(name)

    def _on_lora_blocks(self, index: int) -> bytes:
        return _to_bytes(list(self._idle_weights.adapters.tensors())[index][1])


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
