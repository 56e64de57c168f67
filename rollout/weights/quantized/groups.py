"""Integer weights in groups of inputs: weight[o, i] = scales[o, g] * (levels[o, i] - zeros[o, g]), g = g_idx[i]."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.common import checks
from rollout.weights.quantized.reader import Settings

_BLOCK = 1 << 18  # weights dequantised at a time, so that temporaries stay in the cache


def read_group_size(settings: Settings, default: int, where: str = "") -> int:
    """-1 stands for one group."""
    size = checks.integer(f"the quantisation's {where}group_size", settings.get("group_size", default), low=-1)
    if size == 0:
        raise ValueError(f"the quantisation's {where}group_size must be positive or -1, not 0")
    return size


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] to uint8 [rows, n * 32 / bits], lowest bits first, on a little-endian host."""
    octets = words.flatten().contiguous().view(torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1)).view(len(words), -1)


def consecutive(inputs: int, group_size: int) -> Tensor:
    """The g_idx of a layer that stores none."""
    return torch.arange(inputs) // (inputs if group_size == -1 else group_size)


def check_g_idx(name: str, g_idx: Tensor, groups: int) -> Tensor:
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise ValueError(f"{name} names groups outside the {groups} that have scales")
    return g_idx.long()


def dequantize_groups(levels: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    """levels [out, in], zeros and scales [out, groups] and g_idx [in], to fp32 [out, in]."""
    zeros, scales = zeros.float().contiguous(), scales.float().contiguous()
    weight = torch.empty(levels.shape, dtype=torch.float32)
    step = max(_BLOCK // len(g_idx), 1)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        block = weight[rows].copy_(levels[rows])
        index = g_idx.expand_as(block)
        block.sub_(zeros[rows].gather(1, index)).mul_(scales[rows].gather(1, index))
    return weight
