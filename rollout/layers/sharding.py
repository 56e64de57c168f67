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
    segments: tuple[int, ...] = (1,)  # the proportions of parts that are each sharded, such as gates and then ups

    def pieces(self, full: Tensor, local: Tensor, rank: int, size: int) -> list[tuple[Tensor, Tensor]]:
        """Views of the whole tensor, each with its place in a rank's shard."""
        if self.full == self.local:
            return [(full, local)]
        axis, total = self._axis, sum(self.segments)
        wholes, shards = (
            each.split([each.shape[axis] * share // total for share in self.segments], axis) for each in (full, local)
        )
        return [
            (whole.narrow(axis, shard_start(rank, size, whole.shape[axis], own.shape[axis]), own.shape[axis]), own)
            for whole, own in zip(wholes, shards, strict=True)
        ]

    def join(self, shards: list[Tensor]) -> Tensor:
        if self.full == self.local:
            return shards[0]
        full = torch.empty(self.full, dtype=shards[0].dtype, device="cpu")
        for rank, local in enumerate(shards):
            for target, piece in self.pieces(full, local, rank, len(shards)):
                target.copy_(piece)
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
