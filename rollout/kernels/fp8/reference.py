"""Codes are kept as uint8, because GPUs before Ada have no FP8 type."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = 448.0


class Rows(NamedTuple):
    codes: Tensor  # uint8 [..., width]
    scales: Tensor  # fp32 [..., 1]


def quantize(values: Tensor) -> Rows:
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / LARGEST
    return Rows((values / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8), scales)


def quantize_into(values: Tensor, rows: Rows) -> None:
    for place, result in zip(rows, quantize(values), strict=True):
        place.view(-1)[: result.numel()] = result.flatten()


def dequantize(rows: Rows) -> Tensor:
    return rows.codes.view(torch.float8_e4m3fn).float().mul_(rows.scales)
