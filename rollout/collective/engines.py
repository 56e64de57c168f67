"""What `RolloutEngine(..., process_group=group)` is on rank 0 of the group, and on the others."""

from __future__ import annotations

import inspect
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
from rollout.errors import StateError
from rollout.parallel.follower import Follower
from rollout.parallel.followers import START_SECONDS, Followers
from rollout.parallel.wire import Wire
from rollout.start import start
from weight_sync import WeightSync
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
        joined = join(process_group, options)
        # Shards are gathered by all ranks together, which a push knows how to do.
        pushed = _is_sharded(model) and joined.options.load_format != "dummy"
        if pushed:
            joined = joined._replace(options=replace(joined.options, load_format="dummy"))
        self._start(model, tokenizer, joined)
        try:
            self._ranks.meet("RolloutEngine()", lambda: None)
            if pushed:
                with WeightSync(model, self, timeout=max(joined.options.dist_timeout, START_SECONDS)) as sync:
                    sync.push(0)
        except BaseException:
            self._close()
            raise

    def _start(self, model: Any, tokenizer: Any, joined: Joined) -> None:
        raise NotImplementedError

    @contextmanager
    def awake(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._ranks.meet("awake()", lambda: stack.enter_context(RolloutEngine.awake(self)))
            try:
                yield
            finally:  # so no rank trains while its GPU still generates for another
                self._ranks.meet("the end of awake()", stack.close)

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
        with suppress(StateError):
            self._ranks.meet("shutdown()", lambda: None)
        self._close()

    def __exit__(self, *exception: object) -> None:
        """After an error the others are not waited for: they may be waiting for this rank."""
        if exception[0] is None:
            self.shutdown()
        self._close()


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
        options = joined.options
        followers = Followers(joined.connections, None, options.dist_timeout, trusted=True)
        self._ranks = host = Host(followers, options.dist_timeout)
        try:
            self._assemble(start(model, tokenizer, options, followers), options)
        except BaseException as error:
            followers.close(error)
            raise
        host.engines = [self._view(Seeds(*seeds)) for seeds in joined.seeds]

    def _view(self, seeds: Seeds) -> RolloutEngine:
        view = object.__new__(RolloutEngine)
        vars(view).update(vars(self))
        view._intake = Intake(self._parts, seeds, truncate=self._options.allow_auto_truncate)
        return view


class FollowingEngine(CollectiveEngine):
    _ranks: Guest

    def _start(self, model: Any, tokenizer: Any, joined: Joined) -> None:
        live = isinstance(model, torch.nn.Module)
        device = joined.options.pick_device(ModelSource(model).read().device if live else None)
        wire = Wire(joined.connections[0], trusted=True)
        follower = Follower(wire, joined.rank, device)
        self._ranks, self._device = Guest(wire, follower, joined.options.dist_timeout), device
        self._close = weakref.finalize(self, follower.close, follower.start())

    @cached_property
    def tokenizer(self) -> Any | None:
        return self._ranks.call("tokenizer")

    @property
    def weight_version(self) -> int:
        return int(self._ranks.call("weight_version"))

    @property
    def keeps_adapter_apart(self) -> bool:
        return False

    def stats(self) -> dict[str, Any]:
        return {**self._ranks.call("stats"), "device": str(self._device)}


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
