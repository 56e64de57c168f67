"""Tokenising in a forked child, which inherits every lock that another thread held, but not the thread."""

from __future__ import annotations

import copy
import os
import threading
from typing import Any, NamedTuple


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
