"""One rank's part in `RolloutEngine(..., process_group=group)`.

Rank 0 has the engine's core and serves the others' calls. Each other rank runs a tensor parallel worker on a thread.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from rollout.api.backend import Call, StreamedCall
from rollout.api.local import LocalBackend
from rollout.api.process_group.joining import Joined, join
from rollout.api.process_group.proxy import RankProxy
from rollout.api.process_group.service import RankService
from rollout.core.engine_core import EngineCore
from rollout.core.placement import pick_device
from rollout.core.seeds import Seeds
from rollout.core.start import start
from rollout.core.stats import EngineStats
from rollout.distributed.rpc import RpcChannel
from rollout.distributed.tp_driver import START_SECONDS
from rollout.distributed.tp_worker import TPWorker
from rollout.errors import ClosedError, StateError
from weight_sync import WeightSync
from weight_sync.manifest import Bucket, Manifest
from weight_sync.receiver import Update
from weight_sync.sources.model import ModelSource

# Any rank may give these commands by itself. All give any other, with the same arguments, and it is carried out once.
_INDEPENDENT = (
    "tokenize",
    "weight_version",
    "weights_checksum",
    "get_weights_by_name",
    "fail_weight_update",
    "abort_request",
    "state_dict",
    "load_state_dict",
)


class ProcessGroupBackend:
    _calls: LocalBackend | RankProxy  # rank 0's own, or the way to it
    peers: RankService | RankProxy

    def __init__(self, process_group: Any, model: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        joined = join(process_group, model, options)
        # Shards are gathered by all ranks together, which a push knows how to do.
        self._needs_push = is_sharded(model) and joined.options.load_format != "dummy"
        if self._needs_push:
            joined = joined._replace(options=replace(joined.options, load_format="dummy"))
        self.rank = joined.rank
        self._options = joined.options
        self._stop = self._start_worker(joined) if self.rank else self._start_driver(joined, model, tokenizer)

        self._awake = ExitStack()
        self._depth = 0  # of `awake` blocks
        self._awake_lock = threading.Lock()
        self._process = os.getpid()
        self._leaving = threading.Lock()
        self._closed = False
        atexit.register(self._at_exit)

    def _start_driver(self, joined: Joined, model: Any, tokenizer: Any) -> Callable[[], None]:
        self.peers = service = RankService(joined.connections, joined.options.dist_timeout)
        try:
            core = EngineCore(start(model, tokenizer, joined.options, service.driver), joined.options)
        except BaseException as error:
            service.driver.close(error)
            raise
        service.backends = [LocalBackend(core, Seeds(*seeds)) for seeds in joined.seeds]
        self._calls = service.backends[0]
        return core.close

    def _start_worker(self, joined: Joined) -> Callable[[], None]:
        channel = RpcChannel(joined.connections[0], trusted=True)
        self._device = pick_device(joined.options, None)
        self._worker = TPWorker(channel, joined.rank, self._device)
        self.peers = self._calls = RankProxy(channel, self._worker, joined.options.dist_timeout)
        return partial(self._worker.close, self._worker.start())

    def finish_start(self, engine: Any, model: Any) -> None:
        """Waits for all ranks, and brings a sharded model's weights."""
        self._engine = weakref.ref(engine)
        try:
            self._last_stats = self.peers.collective_call("RolloutEngine()", self._stats)
            if self._needs_push:
                with WeightSync(model, engine, timeout=max(self._options.dist_timeout, START_SECONDS)) as sync:
                    sync.push(0)
        except BaseException:
            self.close()
            raise

    @property
    def tokenizer(self) -> Any | None:
        return self._calls.tokenizer

    def submit(self, call: Call) -> Any:
        return self._calls.submit(call)

    async def async_submit(self, call: Call) -> Any:
        return await self._calls.async_submit(call)

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        def follow(engine: object) -> Iterator[Any]:  # which would leave the group if it were collected
            with closing(cast("Generator[Any, None, None]", self._calls.stream(call))) as items:
                yield None  # taken below: only a started generator cleans up when it is dropped
                yield from items

        followed = follow(self._engine())
        next(followed)
        return followed

    async def async_stream(self, call: StreamedCall) -> AsyncIterator[Any]:
        async def follow(engine: object) -> AsyncIterator[Any]:
            async with aclosing(cast("AsyncGenerator[Any, None]", await self._calls.async_stream(call))) as items:
                yield None
                async for item in items:
                    yield item

        followed = follow(self._engine())
        await anext(followed)
        return followed

    def command(self, name: str, /, **arguments: Any) -> Any:
        if name == "stats":
            return self._stats()
        if name == "weight_version" and self.rank:  # which still answers once the engine has ended
            return self._stats()["weight_version"]
        if name in _INDEPENDENT:
            return self._calls.command(name, **arguments)
        for key, value in arguments.items():
            if isinstance(value, Iterator):  # it may gather shards as it goes, which takes every rank
                arguments[key] = list(value)
            elif is_sharded(value):
                raise ValueError("a sharded model's adapter comes by WeightSync(model, engine, adapter=name)")
        plain = ", ".join(f"{key}={value!r}" for key, value in arguments.items() if _is_plain(value))
        return self.peers.collective_call(f"{name}({plain})", lambda: self._local.command(name, **arguments))

    def _stats(self) -> EngineStats:
        """Once the engine has ended, the counts on another rank than 0 are the last that it has asked for."""
        if not self.rank:
            return self._local.core.stats()
        try:
            self._last_stats = self._calls.command("stats")
        except ClosedError:
            self._last_stats["state"] = "shut down" if self._worker.ended.result() is None else "failed"
        return {**self._last_stats, "device": str(self._device)}

    @property
    def _local(self) -> LocalBackend:
        """For the work of a collective call, which only rank 0 carries out, with its own tensors."""
        assert isinstance(self._calls, LocalBackend)
        return self._calls

    @contextmanager
    def awake(self) -> Iterator[None]:
        """All ranks enter the outermost block. Inner ones are each rank's own, as for the turns of a conversation."""
        with self._awake_lock:
            if not self._depth:
                self.peers.collective_call("awake()", lambda: self._awake.enter_context(self._local.awake()))
            self._depth += 1
        try:
            yield
        except BaseException:
            with suppress(StateError):  # the block's own error says more
                self._end_awake()
            raise
        self._end_awake()

    def _end_awake(self) -> None:
        with self._awake_lock:
            self._depth -= 1
            if not self._depth:
                with self._awake:  # together, so that no rank trains while its GPU still generates for another
                    self.peers.collective_call("the end of awake()", self._awake.close)

    @contextmanager
    def open_update(self, manifest: Manifest, in_flight: str) -> Iterator[Update]:
        with ExitStack() as stack:
            update = _CollectiveUpdate(self.peers, stack)
            update.open(
                f"a push of {len(manifest.shapes)} tensors", lambda: self._local.open_update(manifest, in_flight)
            )
            try:
                yield update
            finally:
                if not update.over:
                    with suppress(StateError):  # the others hear of it, and this rank has its own error
                        self.peers.collective_call("the end of an unfinished push", stack.close)

    def shutdown(self) -> None:
        """A rank that drops its engine, or whose script ends, stays for the others: they may still be generating."""
        if os.getpid() != self._process:
            return
        with self._leaving:
            try:
                with suppress(StateError):
                    if not self._closed:  # rank 0 closes first, or it would take a rank's going for a death
                        self.peers.collective_call("shutdown()", self.close)
            finally:
                self.close()

    def close(self) -> None:
        """Without waiting for the others."""
        if os.getpid() == self._process:
            self._closed = True
            self._stop()
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # the script has ended with a traceback
            self.close()
        else:
            self.shutdown()


class _CollectiveUpdate:
    _update: Update  # on rank 0

    def __init__(self, peers: RankService | RankProxy, stack: ExitStack) -> None:
        self._peers, self._stack, self.over = peers, stack, False

    def open(self, purpose: str, opener: Callable[[], Any]) -> None:
        self._collective_call(purpose, lambda: setattr(self, "_update", self._stack.enter_context(opener())))

    def write(self, bucket: Bucket) -> None:
        self._collective_call(
            f"a push of {', '.join(name for name, _ in bucket[:1])}", lambda: self._update.write(bucket)
        )

    def commit(self, version: int | str | None = None) -> int:
        def commit() -> int:
            with self._stack:  # before another rank goes on to generate
                return self._update.commit(version)

        number = self._collective_call(f"the commit of version {version}", commit)
        self.over = True
        return int(number)

    def _collective_call(self, purpose: str, work: Callable[[], Any]) -> Any:
        if self.over:
            raise StateError("this update is over: it was committed, or a part of it has failed. Open a new one")
        self.over = True  # if it fails, it fails on every rank
        result = self._peers.collective_call(purpose, work)
        self.over = False
        return result


def is_sharded(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and ModelSource(model).sharded


def _is_plain(value: Any) -> bool:
    """Whether the ranks' values can be compared by their text."""
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | None)
