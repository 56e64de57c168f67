"""The names of a model's weights, and the memory that each stands for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Allocate = Callable[[Shapes, torch.dtype], Tensor]  # memory for these tensors, stacked by rows


class ParameterTable:
    """Names are Hugging Face's, and each is one contiguous slice: fused matrices are stacked by rows, never permuted.

    A tensor may go by several names, and may have parts with names of their own: a live model holds all experts in
    one tensor, and a checkpoint has one for each. What has been written is counted in units, the smallest parts.
    """

    def __init__(self, allocate: Allocate, dtype: torch.dtype) -> None:
        self._allocate, self.dtype = allocate, dtype
        self.slices: dict[str, Tensor] = {}
        self.stored: list[str] = []  # as a live model has them; together, all the memory once
        self._units: dict[str, tuple[str, ...]] = {}  # of the names that are not their own unit

    def stack(self, shapes: Shapes, dtype: torch.dtype | None = None) -> Tensor:
        whole = self._allocate(shapes, dtype or self.dtype)
        parts = whole.split([shape[0] for shape in shapes.values()]) if len(shapes) > 1 else [whole]
        self.slices.update(zip(shapes, parts, strict=True))
        self.stored += shapes
        return whole

    def divide(self, name: str, parts: Mapping[str, Tensor]) -> None:
        self.slices.update(parts)
        self._units[name] = tuple(parts)

    def rename(self, old: str, new: str) -> None:
        """Give a second name to each tensor whose name has `old` in it."""
        for name in [name for name in self.slices if old in name]:
            other = name.replace(old, new, 1)
            if other not in self.slices:
                self.slices[other], self._units[other] = self.slices[name], self._units.get(name, (name,))

    def seal(self) -> None:
        """Let go of the owner, whose memory would otherwise wait for the collector of cycles."""
        del self._allocate

    def units(self, names: Iterable[str]) -> list[str]:
        return [unit for name in names for unit in self._units.get(name, (name,))]
