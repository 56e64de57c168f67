"""How a block gets its weights and its buffers."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from rollout.kernels.operands import Linear, RMSNorm
from rollout.layers.lora_layout import Projection
from rollout.layers.parameter_table import ParameterTable
from rollout.layers.quantization import Quantization
from rollout.models.decoder_spec import DecoderSpec


class Buffer(NamedTuple):
    """A tensor with a line for each token of a step. Blocks that ask for equal ones get the same."""

    name: str
    shape: tuple[int, ...]  # of a line
    dtype: torch.dtype | None  # None for the model's
    gemm_input: bool


class Builder:
    def __init__(self, spec: DecoderSpec, table: ParameterTable, quantization: Quantization) -> None:
        self.spec = spec
        self.table = table
        self.method_for = partial(quantization.method_for, table.dtype)
        self.projections: dict[object, Projection] = {}  # by the `id` of their weights
        self.buffers: list[Buffer] = []

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None, gemm_input: bool = False) -> Buffer:
        buffer = Buffer(name, shape, dtype, gemm_input)
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return buffer

    def norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.table.add(f"{name}.weight", (size,)), self.spec.norm_eps, self.spec.norm_offset)

    def linear(
        self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool = False, segments: tuple[int, ...] = (1,)
    ) -> Linear:
        """One matrix, stacked from these modules. `segments` are those of the first, as in `ShardSpec`."""
        modules = {f"{prefix}.{name}": rows for name, rows in outputs.items()}
        shapes = {f"{name}.weight": (rows, inputs) for name, rows in modules.items()}
        method = self.method_for([*shapes], inputs)
        weight, scales = self.table.stack(shapes, method)
        biases = self.table.stack({f"{name}.bias": (rows,) for name, rows in modules.items()}).weight if bias else None
        for kind in ("weight", "bias") if bias else ("weight",):
            self.table.set_segments(f"{next(iter(modules))}.{kind}", segments)
        self.projections[id(weight)] = Projection(inputs, modules, segments)
        return Linear(weight, biases, scales=scales, gemm=method.gemm, format=method.format)
