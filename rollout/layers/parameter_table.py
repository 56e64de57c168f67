"""The names of a model's weights, and the memory that each stands for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.layers.linear import UNQUANTIZED, Allocate, LinearMethod, Shapes, Stored
from rollout.layers.sharding import ShardSpec


@dataclass(eq=False)
class Parameter:
    name: str  # the first that it was given, which every rank knows
    dtype: torch.dtype  # of its values, however they are stored
    stored: Stored  # this rank's shard
    shard: ShardSpec
    method: LinearMethod = UNQUANTIZED
    on_every_rank: bool = True  # a vision tower is on rank 0 alone

    @classmethod
    def plain(cls, name: str, tensor: Tensor) -> Parameter:
        return cls(name, tensor.dtype, Stored(tensor), ShardSpec(tuple(tensor.shape), tuple(tensor.shape)))


class ParameterTable:
    """Names are Hugging Face's, and each is one contiguous slice: fused matrices are stacked by rows, never permuted.

    A tensor may go by several names, and may have parts with names of their own: a live model holds all experts in
    one tensor, and a checkpoint has one for each. What has been written is counted in units, the smallest parts.
    """

    def __init__(self, allocate: Allocate, dtype: torch.dtype) -> None:
        self._allocate, self.dtype = allocate, dtype
        self.parameters: dict[str, Parameter] = {}
        self.stored: list[str] = []  # as a live model has them; together, all the memory once
        self._units: dict[str, tuple[str, ...]] = {}  # of the names that are not their own unit

    def add(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._allocate({name: shape}, dtype or self.dtype)
        self.parameters[name] = Parameter.plain(name, tensor)
        self.stored.append(name)
        return tensor

    def stack(self, shapes: Shapes, method: LinearMethod = UNQUANTIZED) -> Stored:
        whole = method.create(self._allocate, shapes, self.dtype)
        total, start = sum(shape[0] for shape in shapes.values()), 0
        for name, shape in shapes.items():
            end = start + shape[0]
            rows = [each[len(each) * start // total : len(each) * end // total] for each in whole if each is not None]
            self.parameters[name] = Parameter(name, self.dtype, Stored(*rows), ShardSpec(shape, shape), method)
            start = end
        self.stored += shapes
        return whole

    def set_segments(self, name: str, segments: tuple[int, ...]) -> None:
        parameter = self.parameters[name]
        parameter.shard = parameter.shard._replace(segments=segments)

    def divide(self, name: str, parts: Sequence[str]) -> None:
        """Name a stack's matrices, which are of one size and in this order."""
        whole = self.parameters[name]
        matrices = [each.view(len(parts), -1, each.shape[-1]) for each in whole.stored if each is not None]
        shape = matrices[0].shape[1], whole.shard.local[-1]
        for part, *stored in zip(parts, *matrices, strict=True):
            self.parameters[part] = Parameter(part, whole.dtype, Stored(*stored), ShardSpec(shape, shape), whole.method)
        self._units[name] = tuple(parts)

    def rename(self, old: str, new: str) -> None:
        """Give a second name to each tensor whose name has `old` in it."""
        for name in [name for name in self.parameters if old in name]:
            other = name.replace(old, new, 1)
            if other not in self.parameters:
                self.parameters[other] = self.parameters[name]
                self._units[other] = self._units.get(name, (name,))

    def seal(self) -> None:
        """Let go of the owner, whose memory would otherwise wait for the collector of cycles."""
        del self._allocate

    def units(self, names: Iterable[str]) -> list[str]:
        return [unit for name in names for unit in self._units.get(name, (name,))]
