"""Where each rank's shard of a tensor lies in the whole."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


def shard_start(rank: int, size: int, full: int, local: int) -> int:
    """Where a rank's `local` of `full` lines start. Neighbours may repeat a key head, and the last may overlap."""
    repeats = local * size // full if full % local == 0 else 1
    return min(rank // repeats * local, full - local)


class ShardSpec(NamedTuple):
    """Between a whole tensor and the ranks' slices of it."""

    full: Shape
    local: Shape
    halves: bool = False  # gates and then ups, which are sharded alike

    def take(self, tensor: Tensor, rank: int, size: int) -> Tensor:
        """A view, in the shape that `arrange` gives the slice."""
        if self.full == self.local:
            return tensor
        axis = self._axis + self.halves
        tensor = self.arrange(tensor)
        local = self.local[self._axis] // (1 + self.halves)
        return tensor.narrow(axis, shard_start(rank, size, tensor.shape[axis], local), local)

    def arrange(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self._axis, (2, -1)) if self.halves else tensor

    def join(self, slices: list[Tensor]) -> Tensor:
        if self.full == self.local:
            return slices[0]
        full = torch.empty(self.full, dtype=slices[0].dtype, device="cpu")
        for rank, local in enumerate(slices):
            self.take(full, rank, len(slices)).copy_(self.arrange(local))
        return full

    @property
    def _axis(self) -> int:
        return next(axis for axis, length in enumerate(self.full) if length != self.local[axis])


class Sharded(NamedTuple):
    """A whole tensor on its way to the ranks."""

    name: str
    tensor: Tensor
    spec: ShardSpec
    dtype: torch.dtype  # in which its shards travel
