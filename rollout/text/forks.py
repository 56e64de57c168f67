"""Tokenising in a forked child, which inherits every lock that another thread held, but not the thread."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Guarded(NamedTuple):
    lock: threading.Lock
    value: Any


class PerProcess:
    """A tokenizer or a processor, with a lock that is this process's own."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._guarded = {os.getpid(): Guarded(threading.Lock(), value)}

    def get(self) -> Guarded:
        pid = os.getpid()
        if pid not in self._guarded:
            self._guarded.setdefault(pid, Guarded(threading.Lock(), _writable(self._value)))
        return self._guarded[pid]


def _writable(value: Any) -> Any:
    """Encoding first turns padding and truncation off, for which the Rust object waits until nobody reads it.

    In a child, a reader that was at work during the fork never ends. It may have been any thread of the trainer's.
    """
    backend = getattr(getattr(value, "tokenizer", value), "backend_tokenizer", None)
    return copy.deepcopy(value) if backend is not None and (backend.padding or backend.truncation) else value


class lazy(Generic[T]):  # noqa: N801
    """`functools.cached_property` without the lock that it has before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: Any = None) -> T:
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
