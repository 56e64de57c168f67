"""Where each sample's 64-bit seed comes from. No global random state is read or changed."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any, TypeVar

import torch.distributed

from rollout.common import checks

T = TypeVar("T")

_SAMPLE_STRIDE = 0x9E3779B97F4A7C15  # SGLang's, so that its clients can replay one sample of a group


def derive(*parts: int) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def sample_seed(prompt_seed: int, sample: int) -> int:
    return (prompt_seed + sample * _SAMPLE_STRIDE) % (1 << 64)


def rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK") or 0)


def _lacks_seed(sampling: Any) -> bool:
    """Of unchecked options: one dict, or one for each prompt."""
    if isinstance(sampling, list | tuple):
        return any(not isinstance(each, Mapping) or _lacks_seed(each) for each in sampling)
    given = [sampling.get(name) for name in ("seed", "sampling_seed")] if isinstance(sampling, Mapping) else []
    return all(seed is None or (isinstance(seed, list | tuple) and None in seed) for seed in given)


class Seeds:
    """A new seed for each call that brings none."""

    def __init__(self, random_seed: int | None, owner: int | None = None) -> None:
        """`owner` is the rank whose calls these are, if that is not this process."""
        self._owner = owner
        self.random_seed = secrets.randbits(63) if random_seed is None else random_seed
        self._calls = 0
        self._lock = threading.Lock()
        self._reserved = threading.local()

    def reserve(self, call: Callable[[], T], sampling: Any) -> Callable[[], T]:
        """For a call that is read on another thread: it takes its seed now, so that threads cannot change the order."""
        seed = self.next() if _lacks_seed(sampling) else None

        def with_seed() -> T:
            self._reserved.seed = seed
            try:
                return call()
            finally:
                self._reserved.seed = None

        return with_seed

    def next(self) -> int:
        reserved = getattr(self._reserved, "seed", None)
        if reserved is not None:
            return int(reserved)
        with self._lock:
            self._calls += 1
            return derive(self.random_seed, rank() if self._owner is None else self._owner, self._calls)

    def state_dict(self) -> dict[str, int]:
        return {"random_seed": self.random_seed, "calls": self._calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checks.known("key in the engine's state", checks.mapping("state", state), self.state_dict())
        self.random_seed, self._calls = (
            checks.integer("the state's random_seed", state.get("random_seed")),
            checks.integer("the state's calls", state.get("calls"), 0),
        )
