"""LoRA's term in a projection, for tokens with different adapters.

An adapter is some planes. A plane holds RANK ranks of every projection, at offsets that all planes share. Every token
goes through every plane in use, and keeps the result only of its own adapter's: nothing is sorted or gathered.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.tables import RowTables
from rollout.memory import Region
from rollout.memory.staging import upload_into

RANK, MAX_PLANES = 16, 64


class Place(NamedTuple):
    """Of one projection in a plane. Each of its parts, such as q, k and v, has its own A and its own rows of B."""

    start: int
    inputs: int
    parts: tuple[int, ...]  # rows

    @property
    def middle(self) -> int:
        return self.start + len(self.parts) * RANK * self.inputs

    @property
    def end(self) -> int:
        return self.middle + sum(self.parts) * RANK

    def a(self, planes: Tensor, part: int) -> Tensor:
        """[..., RANK, inputs]"""
        return planes[..., self.start : self.middle].unflatten(-1, (-1, RANK, self.inputs))[..., part, :, :]

    def b(self, planes: Tensor, part: int) -> Tensor:
        """[..., rows, RANK]"""
        return planes[..., self.middle : self.end].unflatten(-1, (-1, RANK)).split(list(self.parts), -2)[part]

    @property
    def bounds(self) -> tuple[int, int]:
        """The first rows of the second and third part."""
        ends = [*accumulate(self.parts), sum(self.parts)]
        return ends[0], ends[1]


class Planes:
    """Those that a step uses. Kernels find them by address, so a graph outlives any adapter."""

    def __init__(self, region: Region, tables: RowTables, rows: Tensor, dtype: torch.dtype, cells: int) -> None:
        """`rows` is each token's row, and `cells` is from `scratch_size`."""
        self.rows, self.adapters = rows, tables.adapter
        self.listed: list[tuple[Tensor, int]] = []  # with the number of its adapter
        self.table = region.take((1 + MAX_PLANES, 2), torch.int64)  # their count; then (address, adapter) of each
        self.lowered = region.take((MAX_PLANES, cells), dtype)  # x times A, as [shares, tokens, parts * RANK]

    def use(self, listed: Sequence[tuple[Tensor, int]]) -> None:
        self.listed = list(listed)
        lines = [(len(listed), 0), *((plane.data_ptr(), adapter) for plane, adapter in listed)]
        upload_into(self.table[: len(lines)], lines)


class LowRank(NamedTuple):
    planes: Planes
    place: Place
    first: int = 0  # the token that the input's first line is


def scratch_size(tokens: int) -> int:
    return 1


def add(x: Tensor, low_rank: LowRank, out: Tensor) -> None:
    """out += x A^T B^T, with each token's own A and B."""
    planes, place, first = low_rank
    adapters = planes.adapters[planes.rows[first : first + len(x)].long(), None]
    for plane, adapter in planes.listed:
        for part, columns in enumerate(out.split(list(place.parts), 1)):
            lowered = torch.where(adapters == adapter, x @ place.a(plane, part).T, 0)
            columns.addmm_(lowered, place.b(plane, part).T)
