"""Marks how a method of `RolloutEngine` is carried out on a process group. Without one, the marks do nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeVar, cast

from rollout.api.process_group.backend import is_sharded

Method = TypeVar("Method", bound=Callable[..., Any])


def forwarded(method: Method) -> Method:
    """Any rank may call it by itself, and rank 0 carries it out."""

    def call(engine: Any, /, *arguments: Any, **options: Any) -> Any:
        if engine._group is None or not engine._group.rank:
            return method(engine, *arguments, **options)
        # Rank 0 runs the async twin where there is one, because that can be cancelled.
        twin = f"async_{method.__name__}"
        return engine._group.peers.call(twin if hasattr(type(engine), twin) else method.__name__, *arguments, **options)

    async def async_call(engine: Any, /, *arguments: Any, **options: Any) -> Any:
        if engine._group is None or not engine._group.rank:
            return await method(engine, *arguments, **options)
        return await engine._group.peers.async_call(method.__name__, *arguments, **options)

    return cast("Method", wraps(method)(async_call if inspect.iscoroutinefunction(method) else call))


def collective(method: Method) -> Method:
    """Every rank calls it with the same arguments, and it is carried out once. Tensors are rank 0's."""

    @wraps(method)
    def call(engine: Any, /, *arguments: Any, **options: Any) -> Any:
        if engine._group is None:
            return method(engine, *arguments, **options)
        bound = inspect.signature(method).bind(engine, *arguments, **options)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(value, Iterator):  # it may gather shards as it goes, which takes every rank
                bound.arguments[name] = list(value)
            elif is_sharded(value):
                raise ValueError("a sharded model's adapter comes by WeightSync(model, engine, adapter=name)")
        plain = ", ".join(f"{name}={value!r}" for name, value in bound.arguments.items() if _is_plain(value))
        return engine._group.peers.collective_call(
            f"{method.__name__}({plain})", partial(method, *bound.args, **bound.kwargs)
        )

    return cast("Method", call)


def _is_plain(value: Any) -> bool:
    """Whether the ranks' values can be compared by their text."""
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | None)
