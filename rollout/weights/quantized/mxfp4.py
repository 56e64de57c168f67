"""gpt-oss's MXFP4 experts. The plain tensor NAME is [experts, in, out], and 32 inputs share a scale:

NAME_blocks  uint8 [experts, out, in / 32, 16]  E2M1 values, the first in a byte's low half
NAME_scales  uint8 [experts, out, in / 32]      E8M0: 2 ** (byte - 127), or NaN for 255
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from rollout.weights.quantized.reader import Parts, Quantized, Settings

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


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

    def dequantize() -> Tensor:
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
        pairs = torch.cartesian_prod(values, values).flip(1)  # [256, 2]: what each byte stands for
        weight = torch.empty(shape, dtype=torch.float32)
        for expert, octets, exponents in zip(weight, parts.read(blocks), parts.read(scales), strict=True):
            matrix = pairs.index_select(0, octets.flatten().int()).view(outputs, groups, 32)
            matrix.mul_(exponents.view(torch.float8_e8m0fnu).float()[..., None])
            expert.copy_(matrix.flatten(1).T)
        return weight

    return Quantized(shape, dequantize)
