"""The coordinator's replies as the engine would give them: its own errors, and work that ends with its caller."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from rollout import StateError


class ClosedError(StateError):
    """The pool has failed or was shut down, and no call mends that."""


def result(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped():
        return ray.get(reply)


def request(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped(), _wanted(reply):
        return ray.get(reply)


async def async_request(reply: ray.ObjectRef[Any]) -> Any:
    with _unwrapped(), _wanted(reply):
        return await reply


@contextmanager
def _unwrapped() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except RayActorError as error:
        raise ClosedError("the pool is shut down, or its creator has ended; create a new one") from error


@contextmanager
def _wanted(reply: ray.ObjectRef[Any]) -> Iterator[None]:
    """After Ctrl-C or a cancellation, the samples stop too. Commands go on, because half of one would be worse."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            ray.cancel(reply, recursive=False)  # Ray counts a restart that the call has set off among its children
        raise
