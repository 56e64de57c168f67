"""Codes are kept as uint8, because GPUs before Ada have no FP8 type."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from rollout.kernels.formats import QuantFormat
from rollout.kernels.quantized import reference as quantized


class Rows(NamedTuple):
    codes: Tensor  # uint8 [..., width]
    scales: Tensor  # fp32 [..., 1]


def quantize(values: Tensor) -> Rows:
    return Rows(*quantized.quantize_fp8(values, QuantFormat("fp8", values.shape[-1]), search=False))


def quantize_into(values: Tensor, rows: Rows) -> None:
    for place, result in zip(rows, quantize(values), strict=True):
        place.view(-1)[: result.numel()] = result.flatten()


def dequantize(rows: Rows) -> Tensor:
    return quantized.dequantize(rows.codes, rows.scales, QuantFormat("fp8", rows.codes.shape[-1]))
