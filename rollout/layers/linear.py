"""Linear methods: how the matrix of a projection is stored, loaded and multiplied.

A method sees one rank's shard, and neither adapters nor epilogues, so those work with any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.kernels import torch_gemm
from rollout.kernels.formats import QuantFormat
from rollout.kernels.operands import Gemm
from weight_sync.transport.staging import copy_all

Shapes = Mapping[str, tuple[int, ...]]
Allocate = Callable[[Shapes, torch.dtype], Tensor]  # memory for these tensors, stacked by rows


class Stored(NamedTuple):
    """The rows of both follow the matrix's rows in proportion, so each of several stacked matrices is a slice."""

    weight: Tensor
    scales: Tensor | None = None


class LinearMethod(Protocol):
    @property
    def format(self) -> QuantFormat | None:
        """What the fused and the grouped GEMMs are to unpack."""

    @property
    def gemm(self) -> Gemm:
        """For where no epilogue is fused. It is captured in CUDA graphs."""

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        """For matrices [out, in] that are multiplied as one, by inputs in `dtype`."""

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        """In place, from floats of any dtype on any device. Checkpoints and pushes alike are quantised here."""

    def read(self, stored: Stored) -> Tensor:
        """The values that `gemm` multiplies by."""


class UnquantizedLinearMethod:
    """It also stores every parameter that is no projection."""

    format = None
    gemm = staticmethod(torch_gemm.gemm)

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        return Stored(allocate(shapes, dtype))

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        copy_all([target.weight for target in targets], values)

    def read(self, stored: Stored) -> Tensor:
        return stored.weight


UNQUANTIZED = UnquantizedLinearMethod()
