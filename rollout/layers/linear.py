"""Linear methods: how the matrix of a projection is stored, loaded and multiplied.

A method sees one rank's shard, and neither adapters nor epilogues, so those work with any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.kernels import torch_gemm
from rollout.kernels.operands import Gemm
from weight_sync.transport.staging import copy_all

Shapes = Mapping[str, tuple[int, ...]]
Allocate = Callable[[Shapes, torch.dtype], Tensor]  # memory for these tensors, stacked by rows


class Stored(NamedTuple):
    """The rows of both follow the matrix's rows in proportion, so each of several stacked matrices is a slice."""

    weight: Tensor
    scales: Tensor | None = None


class LinearMethod(Protocol):
    fused: bool  # `kernels/gemm/fused_triton.py` reads this format. If not, each epilogue is a kernel of its own

    @property
    def gemm(self) -> Gemm:
        """It is captured in CUDA graphs, and must be batch-invariant if it is to serve deterministic mode."""

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        """For matrices [out, in] that are multiplied as one, by inputs in `dtype`."""

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        """In place, from floats of any dtype on any device. Checkpoints and pushes alike are quantised here."""

    def read(self, stored: Stored) -> Tensor:
        """The values that `gemm` multiplies by."""


class UnquantizedLinearMethod:
    """It also stores every parameter that is no projection."""

    fused = True
    gemm = staticmethod(torch_gemm.gemm)

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        return Stored(allocate(shapes, dtype))

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        copy_all([target.weight for target in targets], values)

    def read(self, stored: Stored) -> Tensor:
        return stored.weight


UNQUANTIZED = UnquantizedLinearMethod()
