"""The broadcast groups that a trainer hosts in SGLang's way. It counts on every rank of an engine to join."""

from __future__ import annotations

import math
import threading
from itertools import accumulate, repeat
from typing import Any

import torch

from rollout.common import checks
from rollout.errors import OutOfMemoryError
from weight_sync.manifest import Bucket, read_dtype, read_shape
from weight_sync.sglang.payloads import split_bytes
from weight_sync.transport.broadcast import BroadcastGroup


class UpdateGroups:
    def __init__(self, device: torch.device, seconds: float, offset: int) -> None:
        """For the engine's rank `offset`."""
        self._device, self._seconds, self._offset = device, seconds, offset
        self._groups: dict[str, tuple[BroadcastGroup, threading.Lock]] = {}

    def join(self, name: str, master: tuple[str, int], first_rank: int, size: int, backend: str) -> None:
        group = BroadcastGroup(backend, self._device, self._seconds)
        self.leave(name)  # of a trainer that has died, as a rule
        entry = self._groups[name] = group, threading.Lock()
        try:
            with entry[1]:
                group.join(master, name, first_rank + self._offset, size)
        except BaseException:
            if self._groups.get(name) is entry:
                self.leave(name)
            raise

    def receive(self, name: str, names: Any, dtypes: Any, shapes: Any, load_format: Any) -> Bucket:
        """The tensors of one call. All are received before any is judged, because a refusal would block the sender."""
        group, lock = self.find(name)
        try:
            with lock:
                return _receive(group, names, dtypes, shapes, load_format)
        except BaseException as error:
            group.close()  # which fails the sender's broadcast
            if isinstance(error, RuntimeError):
                raise OutOfMemoryError(f"there is no room for the tensors of this call; send fewer: {error}") from None
            raise

    def break_off(self, name: str) -> None:
        entry = self._groups.get(name)
        if entry is not None:
            entry[0].close()

    def leave(self, name: str) -> None:
        self.break_off(name)
        self._groups.pop(name, None)

    def close(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def find(self, name: Any) -> tuple[BroadcastGroup, threading.Lock]:
        entry = self._groups.get(checks.string("group_name", name))
        if entry is None:
            raise ValueError(f"there is no weight update group {name!r:.80}; call init_weights_update_group first")
        return entry


def _receive(group: BroadcastGroup, names: Any, dtypes: Any, shapes: Any, load_format: Any) -> Bucket:
    names = [checks.string("a name", name) for name in checks.listing("names", names)]
    dtypes = [*map(read_dtype, names, checks.listing("dtypes", dtypes, len(names)))]
    shapes = [*map(read_shape, names, checks.listing("shapes", shapes, len(names)))]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    if load_format is None:
        tensors = map(split_bytes, group.receive(sizes), repeat(0), shapes, dtypes)
        return list(zip(names, tensors, strict=True))
    checks.choice("load_format", load_format, ["flattened_bucket"])
    [flat] = group.receive([sum(sizes)])
    places = zip(names, accumulate(sizes, initial=0), shapes, dtypes, strict=False)
    return [(name, split_bytes(flat, start, shape, dtype)) for name, start, shape, dtype in places]
