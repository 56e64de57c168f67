"""Values that are made when they are first read, in ways that a fork cannot leave locked."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):  # noqa: N801
    """`functools.cached_property` without the lock that it has before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value


class once(lazy[T]):  # noqa: N801
    """For a value that is slow to make: threads that come together wait for the first, and do not each make it."""

    def __get__(self, instance: Any, owner: Any = None) -> T:
        name, known = self._compute.__name__, vars(instance)
        with known.setdefault(f"{name} lock of process {os.getpid()}", threading.Lock()):
            value: T = known[name] if name in known else super().__get__(instance)
        return value


class Deferred(NamedTuple):
    make: Callable[[], Any]


class deferrable(Generic[T]):  # noqa: N801
    """A dataclass's field that is None by default, and may be given as a `Deferred`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> T | None:
        value: Any = None if instance is None else vars(instance).get(self._name)
        if isinstance(value, Deferred):
            value = vars(instance)[self._name] = value.make()
        made: T | None = value
        return made

    def __set__(self, instance: Any, value: T | Deferred | None) -> None:
        vars(instance)[self._name] = value
