"""The number formats of quantised matrices."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# By code, as bitsandbytes has them; and E2M1.
LEVELS = {
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
    "fp4": tuple(sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
    "mxfp4": tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)),
}
ROW = 1 << 20  # as a group: more than any row has


class QuantFormat(NamedTuple):
    kind: str  # "fp8", which is e4m3; "nf4", "fp4" or "mxfp4"; "int4" or "int8", which are unsigned
    group: int  # neighbours in a row that share a scale; a power of two
    scale_dtype: str = "float32"  # integers have their checkpoint's, and MXFP4 has E8M0 in a "uint8"

    @classmethod
    def parse(cls, text: str) -> QuantFormat:
        kind, group, *scale_dtype = text.split("/")
        return cls(kind, int(group), *scale_dtype)

    def __str__(self) -> str:
        return f"{self.kind}/{self.group}/{self.scale_dtype}".removesuffix("/float32")

    @property
    def codes_per_byte(self) -> int:
        """Of two, the first is in the high bits."""
        return 1 if self.kind in ("fp8", "int8") else 2

    @property
    def has_zero_points(self) -> bool:
        """Each follows its group's scale, in the same tensor. Even bfloat16 holds 0 to 255 exactly."""
        return self.kind in ("int4", "int8")

    @property
    def comes_packed(self) -> bool:
        """The engine has no quantiser for it, and takes a checkpoint's own codes and scales."""
        return self.has_zero_points or self.kind == "mxfp4"

    def holds(self, other: str | None) -> bool:
        """Whether a matrix in that format can be kept in this one exactly. Scales that come packed can be repeated."""
        groups = [self.group << shift for shift in range(8 if self.comes_packed else 1)]
        return other in [str(self._replace(group=group)) for group in groups]


@cache
def levels_of(format: QuantFormat, device: torch.device) -> Tensor | None:
    """fp32 [16]: what each code of a 4-bit float stands for. None for FP8 and integers."""
    return torch.tensor(LEVELS[format.kind], dtype=torch.float32, device=device) if format.kind in LEVELS else None
