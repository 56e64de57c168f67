"""The linear methods that keep a matrix in 8 or 4 bits, and which matrices get them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout.kernels import for_tensor
from rollout.kernels.formats import QuantFormat
from rollout.kernels.quantized import reference
from rollout.layers.linear import UNQUANTIZED, Allocate, LinearMethod, Shapes, Stored

FP8 = QuantFormat("fp8", 128)

_CHUNK = 1 << 23  # values quantised at a time, which bounds the temporaries


@dataclass(frozen=True)
class QuantizedLinearMethod:
    format: QuantFormat
    search: bool = False  # as in `quantize_fp8`

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        def narrowed(factor: int) -> Shapes:
            return {name: (*shape[:-1], -(-shape[-1] // factor)) for name, shape in shapes.items()}

        codes = allocate(narrowed(1 if self.format.kind == "fp8" else 2), torch.uint8)
        return Stored(codes, allocate(narrowed(self.format.group), torch.float32))

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        for (codes, scales), matrix in zip(targets, values, strict=True):
            assert scales is not None
            rows = max(1, _CHUNK // matrix.shape[-1])
            chunks = (each.flatten(0, -2).split(rows) for each in (matrix, codes, scales))
            for chunk, *places in zip(*chunks, strict=True):
                for place, result in zip(places, self._quantize(chunk.to(codes.device)), strict=True):
                    place.copy_(result)

    def read(self, stored: Stored) -> Tensor:
        assert stored.scales is not None
        return reference.dequantize(stored.weight, stored.scales, self.format)

    def gemm(
        self, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, out: Tensor, accumulate: bool
    ) -> None:
        for_tensor("quantized", x).gemm(self.format, x, weight, scales, bias, out, accumulate)

    def _quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.format.kind == "fp8":
            return reference.quantize_fp8(values, self.format, self.search)
        return reference.quantize_4bit(values, self.format)


@dataclass(frozen=True)
class Quantization:
    """How the projections and experts of our decoder are stored."""

    fp8: bool = False  # all of them
    formats: Mapping[str, str] = field(default_factory=dict)  # of the model's own, as in a manifest

    def method_for(self, names: Sequence[str], inputs: int) -> LinearMethod:
        """For matrices that are multiplied as one. Without `fp8` it loses nothing: what cannot stay packed is not."""
        own, *others = {self.formats.get(name) for name in names}
        format = None if own is None or others else QuantFormat.parse(own)
        if format is not None and inputs % format.group == 0:
            return QuantizedLinearMethod(format, search=True)
        return QuantizedLinearMethod(FP8) if self.fp8 else UNQUANTIZED
