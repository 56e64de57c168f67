"""gpt-oss's MXFP4 experts. The plain tensor NAME is [experts, in, out], and 32 inputs share a scale:

NAME_blocks  uint8 [experts, out, in / 32, 16]  E2M1 values, the first in a byte's low half
NAME_scales  uint8 [experts, out, in / 32]      E8M0: 2 ** (byte - 127), or NaN for 255
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from rollout.kernels.formats import QuantFormat
from rollout.kernels.quantized import reference
from rollout.layers.quantization import PackedMatrix
from rollout.weights.quantized.reader import Parts, Quantized, Settings

_FORMAT = QuantFormat("mxfp4", 32, "uint8")


class Mxfp4:
    method: ClassVar[str] = "mxfp4"
    format = "mxfp4"

    def __init__(self, settings: Settings) -> None:
        """The format has no settings."""

    def find(self, parts: Parts) -> dict[str, Quantized]:
        return {name: _take(parts, name) for name in parts.stems("_blocks", "_scales")}


def _take(parts: Parts, name: str) -> Quantized:
    blocks, scales = f"{name}_blocks", f"{name}_scales"
    experts, outputs, groups, _ = parts.shape(blocks, ndim=4)
    parts.take(blocks, ["U8"], (experts, outputs, groups, 16))
    parts.take(scales, ["U8"], (experts, outputs, groups))
    shape = (experts, groups * 32, outputs)

    def pack() -> PackedMatrix:
        octets = parts.read(blocks).flatten(-2)
        return PackedMatrix(shape, _FORMAT, (octets << 4).bitwise_or_(octets >> 4), parts.read(scales))

    def dequantize() -> Tensor:
        packed, weight = pack(), torch.empty(shape, dtype=torch.float32)
        for expert, codes, exponents in zip(weight, packed.codes, packed.scales, strict=True):
            expert.copy_(reference.dequantize(codes, exponents, _FORMAT).T)
        return weight

    return Quantized(shape, dequantize, str(_FORMAT), pack)
