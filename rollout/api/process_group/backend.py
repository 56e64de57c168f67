"""One rank's part in `RolloutEngine(..., process_group=group)`.

Rank 0 has the engine's core and serves the others' calls. Each other rank runs a tensor parallel worker on a thread.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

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

MakeEngine = Callable[[EngineCore, Seeds], Any]


class ProcessGroupBackend:
    core: EngineCore | None = None  # on rank 0
    peers: RankService | RankProxy

    def __init__(
        self, process_group: Any, model: Any, tokenizer: Any, options: Mapping[str, Any], make_engine: MakeEngine
    ) -> None:
        joined = join(process_group, model, options)
        # Shards are gathered by all ranks together, which a push knows how to do.
        self._needs_push = is_sharded(model) and joined.options.load_format != "dummy"
        if self._needs_push:
            joined = joined._replace(options=replace(joined.options, load_format="dummy"))
        self.rank = joined.rank
        self._options = joined.options
        self._stop = (
            self._start_worker(joined) if self.rank else self._start_driver(joined, model, tokenizer, make_engine)
        )

        self._awake = ExitStack()
        self._depth = 0  # of `awake` blocks
        self._awake_lock = threading.Lock()
        self._process = os.getpid()
        self._leaving = threading.Lock()
        self._closed = False
        atexit.register(self._at_exit)

    def _start_driver(self, joined: Joined, model: Any, tokenizer: Any, make_engine: MakeEngine) -> Callable[[], None]:
        self.peers = service = RankService(joined.connections, joined.options.dist_timeout)
        try:
            self.core = EngineCore(start(model, tokenizer, joined.options, service.driver), joined.options)
        except BaseException as error:
            service.driver.close(error)
            raise
        service.engines = [make_engine(self.core, Seeds(*seeds)) for seeds in joined.seeds]
        return self.core.close

    def _start_worker(self, joined: Joined) -> Callable[[], None]:
        channel = RpcChannel(joined.connections[0], trusted=True)
        self._device = pick_device(joined.options, None)
        self._worker = TPWorker(channel, joined.rank, self._device)
        self.peers = RankProxy(channel, self._worker, joined.options.dist_timeout)
        return partial(self._worker.close, self._worker.start())

    def finish_start(self, engine: Any, model: Any) -> None:
        """Waits for all ranks, and brings a sharded model's weights."""
        try:
            self._last_stats = self.peers.collective_call("RolloutEngine()", self.stats)
            if self._needs_push:
                with WeightSync(model, engine, timeout=max(self._options.dist_timeout, START_SECONDS)) as sync:
                    sync.push(0)
        except BaseException:
            self.close()
            raise

    @cached_property
    def tokenizer(self) -> Any | None:
        """A copy of rank 0's."""
        assert isinstance(self.peers, RankProxy)
        return self.peers.call("tokenizer")

    def stats(self) -> EngineStats:
        """Once the engine has ended, the counts on another rank than 0 are the last that it has asked for."""
        if isinstance(self.peers, RankService):
            return self._own_core.stats()
        try:
            self._last_stats = self.peers.call("stats")
        except ClosedError:
            self._last_stats["state"] = "shut down" if self._worker.ended.result() is None else "failed"
        return {**self._last_stats, "device": str(self._device)}

    @property
    def _own_core(self) -> EngineCore:
        """For the work of a collective call, which only rank 0 carries out."""
        assert self.core is not None
        return self.core

    @contextmanager
    def awake(self) -> Iterator[None]:
        """All ranks enter the outermost block. Inner ones are each rank's own, as for the turns of a conversation."""
        with self._awake_lock:
            if not self._depth:
                self.peers.collective_call("awake()", lambda: self._awake.enter_context(self._own_core.memory.awake()))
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
                f"a push of {len(manifest.shapes)} tensors", lambda: self._own_core.updater.open(manifest, in_flight)
            )
            try:
                yield update
            finally:
                if not update.over:
                    with suppress(StateError):  # the others hear of it, and this rank has its own error
                        self.peers.collective_call("the end of an unfinished push", stack.close)

    def leave(self) -> None:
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
            self.leave()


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
