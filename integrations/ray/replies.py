"""The coordinator's replies as the engine would give them: its own errors, and work that ends with its caller."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from rollout import StateError


class ClosedError(StateError):
    """The pool has failed or was shut down, and no call mends that."""


class _Process:
    forked = False  # it has only a copy of another's connection to Ray, on which any call would hang


os.register_at_fork(after_in_child=lambda: setattr(_Process, "forked", ray.is_initialized()))


def is_forked() -> bool:
    return _Process.forked


def check_not_forked() -> None:
    if is_forked():
        raise StateError("Ray does not work in a forked process: call the pool from its parent, or from a Ray actor")


def result(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped():
        return ray.get(reply)


def request(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped(), _wanted(reply):
        return ray.get(reply)


async def async_request(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped(), _wanted(reply):
        return await reply


def stream(replies: ray.ObjectRefGenerator) -> Iterator[Any]:
    """Waits for the first reply, which says that the call is taken in. Only a started generator cleans up."""

    def follow() -> Iterator[Any]:
        with _unwrapped(), _wanted(replies):
            for reply in replies:
                yield ray.get(reply)

    followed = follow()
    next(followed)
    return followed


async def async_stream(replies: ray.ObjectRefGenerator) -> AsyncIterator[Any]:
    async def follow() -> AsyncIterator[Any]:
        with _unwrapped(), _wanted(replies):
            async for reply in replies:
                yield await reply

    followed = follow()
    await anext(followed)
    return followed


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except RayActorError as error:
        raise ClosedError("the pool is shut down, or its creator has ended; create a new one") from error


@contextmanager
def _wanted(reply: ray.ObjectRef[Any] | ray.ObjectRefGenerator) -> Iterator[None]:
    """Ctrl-C, a cancellation or a dropped stream stops the samples. Commands go on: half of one would be worse."""
    try:
        yield
    except BaseException as error:
        # A stream may be dropped after `ray.shutdown()`, and `ray.cancel` would then start a new instance.
        if not isinstance(error, Exception) and ray.is_initialized():
            ray.cancel(reply, recursive=False)  # Ray counts a restart that the call has set off among its children
        raise
