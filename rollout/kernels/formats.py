"""The number formats of quantised matrices."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# By code, as bitsandbytes has them.
_LEVELS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}


class QuantFormat(NamedTuple):
    kind: str  # "fp8", which is e4m3; "nf4" or "fp4"
    group: int  # neighbours in a row that share a scale; a power of two

    @classmethod
    def parse(cls, text: str) -> QuantFormat:
        kind, group = text.split("/")
        return cls(kind, int(group))

    def __str__(self) -> str:
        return f"{self.kind}/{self.group}"


@cache
def levels_of(format: QuantFormat, device: torch.device) -> Tensor | None:
    """fp32 [16]: what each code of a 4-bit format stands for. None for FP8."""
    return None if format.kind == "fp8" else torch.tensor(_LEVELS[format.kind], dtype=torch.float32, device=device)
