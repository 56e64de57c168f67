"""The linear methods that keep a matrix in 8 or 4 bits, and which matrices get them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout.kernels import for_tensor
from rollout.kernels.formats import ROW, QuantFormat
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.quantized import reference
from rollout.layers.linear import UNQUANTIZED, Allocate, LinearMethod, Shapes, Stored

# e4m3 spans 15 binades, so finer scales would gain little. They would cost a third of the GEMMs' speed.
FP8 = QuantFormat("fp8", ROW)
BLOCK_FP8 = QuantFormat("fp8", 128)  # for checkpoints that have such scales

_CHUNK = 1 << 23  # values quantised at a time, which bounds the temporaries
MIN_GROUP = 16  # in smaller groups, the scales would outweigh the codes


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A checkpoint's matrix, or stack of them, in a format that `comes_packed`. It stands in a bucket for a tensor."""

    shape: tuple[int, ...]  # of its values
    format: QuantFormat
    codes: Tensor
    scales: Tensor

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def bounds(self) -> Tensor:
        """For each group, the largest magnitude that a code can stand for."""
        factors, zeros = reference.unpack_scales(self.scales, self.format)
        if zeros is None:
            return factors * 6  # E2M1's largest
        return factors * zeros.maximum((15 if self.format.kind == "int4" else 255) - zeros)

    def in_groups_of(self, group: int) -> Stored:
        """Which divides its own."""
        by_group = self.scales.unflatten(-1, (-1, 1 + self.format.has_zero_points))
        return Stored(self.codes, by_group.repeat_interleave(self.format.group // group, -2).flatten(-2))


Incoming = Sequence[tuple[str, Tensor | PackedMatrix]]  # a bucket, as the engine takes it


@dataclass(frozen=True)
class QuantizedLinearMethod:
    format: QuantFormat
    search: bool = False  # as in `quantize_fp8`
    # Values are rounded to this first. Or the engine would follow small updates of fp32 master weights, which a trainer
    # under autocast cannot see, and the two would drift apart.
    through: torch.dtype | None = None
    transposed: bool = False  # its values are [..., in, out]; its codes and scales never are

    def create(self, allocate: Allocate, shapes: Shapes, dtype: torch.dtype) -> Stored:
        if self.transposed:
            shapes = {name: (*shape[:-2], shape[-1], shape[-2]) for name, shape in shapes.items()}

        def narrowed(factor: int, each: int = 1) -> Shapes:
            return {name: (*shape[:-1], -(-shape[-1] // factor) * each) for name, shape in shapes.items()}

        codes = allocate(narrowed(self.format.codes_per_byte), torch.uint8)
        scales = narrowed(self.format.group, 1 + self.format.has_zero_points)
        return Stored(codes, allocate(scales, getattr(torch, self.format.scale_dtype)))

    def write(self, targets: Sequence[Stored], values: Sequence[Tensor]) -> None:
        assert not self.format.comes_packed
        for (codes, scales), matrix in zip(targets, values, strict=True):
            assert scales is not None
            one_kernel = self.format == FP8 and not self.search
            no_temporaries = one_kernel and matrix.is_cuda and matrix.device == codes.device and matrix.is_contiguous()
            no_temporaries = no_temporaries and self.through in (None, matrix.dtype)
            rows = max(1, (matrix.numel() if no_temporaries else _CHUNK) // matrix.shape[-1])
            chunks = (each.flatten(0, -2).split(rows) for each in (matrix, codes, scales))
            for chunk, *places in zip(*chunks, strict=True):
                chunk = chunk.to(codes.device, self.through)
                if one_kernel:
                    with torch.cuda.device_of(codes):
                        for_tensor("fp8", codes).quantize_into(chunk.contiguous(), Rows(*places))
                else:
                    for place, result in zip(places, self._quantize(chunk), strict=True):
                        place.copy_(result)

    def read(self, stored: Stored) -> Tensor:
        assert stored.scales is not None
        values = reference.dequantize(stored.weight, stored.scales, self.format)
        return values.mT.contiguous() if self.transposed else values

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

    def method_for(
        self, dtype: torch.dtype, names: Sequence[str], inputs: int, transposed: bool = False
    ) -> LinearMethod:
        """For matrices that are multiplied as one. Without `fp8` it loses nothing: what cannot stay packed is not."""
        own = {self.formats.get(name) for name in names}
        formats = [QuantFormat.parse(each) for each in own if each is not None]
        if formats:
            group = math.gcd(*(each.group for each in formats))
            format = formats[0]._replace(group=group if group == ROW else math.gcd(inputs, group))
            by_inputs = transposed == (format.kind == "mxfp4")  # the other formats have groups along the last axis
            if by_inputs and format.group >= MIN_GROUP and all(map(format.holds, own)):
                return QuantizedLinearMethod(format, search=True, transposed=transposed)
        return QuantizedLinearMethod(FP8, through=dtype) if self.fp8 else UNQUANTIZED
