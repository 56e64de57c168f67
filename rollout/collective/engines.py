"""What `RolloutEngine(..., process_group=group)` is on rank 0 of the group, and on the others."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

import torch

from rollout.calls.intake import Intake
from rollout.calls.seeds import Seeds
from rollout.collective.guest import Guest
from rollout.collective.host import Host
from rollout.collective.joining import Joined, join
from rollout.engine import RolloutEngine
from rollout.errors import ClosedError, StateError
from rollout.parallel.follower import Follower
from rollout.parallel.followers import START_SECONDS
from rollout.parallel.wire import Wire
from rollout.start import start
from weight_sync import WeightSync
from weight_sync.deadline import spawn
from weight_sync.manifest import Bucket, Manifest
from weight_sync.receiver import Update
from weight_sync.sources import ModelSource

# Every rank gives these, and they are carried out once. Tensors are rank 0's.
COMMANDS = (
    "release_memory_occupation", "resume_memory_occupation", "pause_generation", "continue_generation", "flush_cache",
    "load_lora_adapter", "load_lora_adapter_from_tensors", "unload_lora_adapter", "update_weight_version",
    "update_weights_from_tensor", "update_weights_from_disk", "begin_weight_update", "end_weight_update",
    "init_weights_update_group", "update_weights_from_distributed", "destroy_weights_update_group",
)  # fmt: skip


class CollectiveEngine(RolloutEngine):
    _ranks: Host | Guest

    def __init__(self, model: Any, tokenizer: Any = None, *, process_group: Any, **options: Any) -> None:
        joined = join(process_group, model, options)
        # Shards are gathered by all ranks together, which a push knows how to do.
        pushed = _is_sharded(model) and joined.options.load_format != "dummy"
        if pushed:
            joined = joined._replace(options=replace(joined.options, load_format="dummy"))
        self._start(model, tokenizer, joined)
        self._parting = _Parting(self._ranks, self._close)
        weakref.finalize(self, spawn, self._parting.leave).atexit = False
        self._awake, self._depth, self._awake_lock = ExitStack(), 0, threading.Lock()
        try:
            self._last_stats = self._ranks.meet("RolloutEngine()", self.stats)
            if pushed:
                with WeightSync(model, self, timeout=max(joined.options.dist_timeout, START_SECONDS)) as sync:
                    sync.push(0)
        except BaseException:
            self._parting.close()
            raise

    def _start(self, model: Any, tokenizer: Any, joined: Joined) -> None:
        raise NotImplementedError

    @contextmanager
    def awake(self) -> Iterator[None]:
        """All ranks enter the outermost block. Inner ones are each rank's own, as for the turns of a conversation."""
        with self._awake_lock:
            if not self._depth:
                self._ranks.meet("awake()", lambda: self._awake.enter_context(RolloutEngine.awake(self)))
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
                with self._awake:  # a meeting, so that no rank trains while its GPU still generates for another
                    self._ranks.meet("the end of awake()", self._awake.close)

    @contextmanager
    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> Iterator[Update]:
        with ExitStack() as stack:
            update = _CollectiveUpdate(self._ranks, stack)
            update.open(
                f"a push of {len(manifest.shapes)} tensors",
                partial(RolloutEngine.open_update, self, manifest, in_flight),
            )
            try:
                yield update
            finally:
                if not update.over:
                    with suppress(StateError):  # the others hear of it, and this rank has its own error
                        self._ranks.meet("the end of an unfinished push", stack.close)

    def shutdown(self) -> None:
        self._parting.leave()

    def __exit__(self, *exception: object) -> None:
        """After an error the others are not waited for: they may be waiting for this rank."""
        if exception[0] is None:
            self.shutdown()
        self._parting.close()


class _Parting:
    """A rank that drops its engine, or whose script ends, stays for the others: they may still be generating."""

    def __init__(self, ranks: Host | Guest, close: Callable[[], object]) -> None:
        self._ranks, self._close = ranks, close
        self._process, self._leaving, self._closed = os.getpid(), threading.Lock(), False
        atexit.register(self._at_exit)

    def leave(self) -> None:
        if os.getpid() == self._process:
            with self._leaving:
                try:
                    with suppress(StateError):
                        if not self._closed:  # rank 0 closes first, or it would take a rank's going for a death
                            self._ranks.meet("shutdown()", self.close)
                finally:
                    self.close()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._closed = True
            self._close()
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # the script has ended with a traceback
            self.close()
        else:
            self.leave()


class _CollectiveUpdate:
    _update: Update  # on rank 0

    def __init__(self, ranks: Host | Guest, stack: ExitStack) -> None:
        self._ranks, self._stack, self.over = ranks, stack, False

    def open(self, purpose: str, opener: Callable[[], Any]) -> None:
        self._meet(purpose, lambda: setattr(self, "_update", self._stack.enter_context(opener())))

    def write(self, bucket: Bucket) -> None:
        self._meet(f"a push of {', '.join(name for name, _ in bucket[:1])}", lambda: self._update.write(bucket))

    def commit(self, version: int | str | None = None) -> int:
        def commit() -> int:
            with self._stack:  # before another rank goes on to generate
                return self._update.commit(version)

        number = self._meet(f"the commit of version {version}", commit)
        self.over = True
        return int(number)

    def _meet(self, purpose: str, work: Callable[[], Any]) -> Any:
        if self.over:
            raise StateError("this update is over: it was committed, or a part of it has failed. Open a new one")
        self.over = True  # if it fails, it fails on every rank
        result = self._ranks.meet(purpose, work)
        self.over = False
        return result


class LeadingEngine(CollectiveEngine):
    def _start(self, model: Any, tokenizer: Any, joined: Joined) -> None:
        options, plain = joined.options, object.__new__(RolloutEngine)
        self._ranks = host = Host(joined.connections, options.dist_timeout)
        try:
            plain._assemble(start(model, tokenizer, options, host.followers), options)
        except BaseException as error:
            host.followers.close(error)
            raise
        vars(self).update(vars(plain))  # which outlives this object for as long as the others need it
        host.engines = [plain, *(_view(plain, Seeds(*seeds)) for seeds in joined.seeds[1:])]


def _view(engine: RolloutEngine, seeds: Seeds) -> RolloutEngine:
    view = object.__new__(RolloutEngine)
    vars(view).update(vars(engine))
    view._intake = Intake(engine._parts, seeds, truncate=engine._options.allow_auto_truncate)
    return view


class FollowingEngine(CollectiveEngine):
    _ranks: Guest

    def _start(self, model: Any, tokenizer: Any, joined: Joined) -> None:
        wire, self._device = Wire(joined.connections[0], trusted=True), joined.options.pick_device(None)
        self._follower = follower = Follower(wire, joined.rank, self._device)
        self._ranks = Guest(wire, follower, joined.options.dist_timeout)
        self._close = partial(follower.close, follower.start())

    @cached_property
    def tokenizer(self) -> Any | None:
        return self._ranks.call("tokenizer")

    @property
    def weight_version(self) -> int:
        return int(self.stats()["weight_version"])

    @property
    def keeps_adapter_apart(self) -> bool:
        return False

    def stats(self) -> dict[str, Any]:
        """Once the engine has ended, the counts are the last that this rank has asked for."""
        try:
            self._last_stats = self._ranks.call("stats")
        except ClosedError:
            self._last_stats["state"] = "shut down" if self._follower.ended.result() is None else "failed"
        return {**self._last_stats, "device": str(self._device)}


def _is_sharded(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and ModelSource(model).sharded


def _collective(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def command(self: CollectiveEngine, *arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(method).bind(self, *arguments, **options)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(value, Iterator):  # it may gather shards as it goes, which takes every rank
                bound.arguments[name] = list(value)
            elif _is_sharded(value):
                raise ValueError("a sharded model's adapter comes by WeightSync(model, engine, adapter=name)")
        plain = ", ".join(f"{name}={value!r}" for name, value in bound.arguments.items() if _is_plain(value))
        return self._ranks.meet(f"{method.__name__}({plain})", partial(method, *bound.args, **bound.kwargs))

    return command


def _is_plain(value: Any) -> bool:
    """Whether the ranks' values can be compared by their text."""
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | None)


def _forwarded(method: Callable[..., Any]) -> Callable[..., Any]:
    # Rank 0 runs the async twin where there is one, because that can be cancelled.
    name = twin if hasattr(RolloutEngine, twin := f"async_{method.__name__}") else method.__name__

    def call(self: FollowingEngine, *arguments: Any, **options: Any) -> Any:
        return self._ranks.call(name, *arguments, **options)

    async def async_call(self: FollowingEngine, *arguments: Any, **options: Any) -> Any:
        return await self._ranks.async_call(name, *arguments, **options)

    return wraps(method)(async_call if inspect.iscoroutinefunction(method) else call)


for _name, _method in vars(RolloutEngine).items():
    if _name in COMMANDS:
        setattr(CollectiveEngine, _name, _collective(_method))
    elif not (_name.startswith("_") or _name in vars(CollectiveEngine) or _name in vars(FollowingEngine)):
        setattr(FollowingEngine, _name, _forwarded(_method))
