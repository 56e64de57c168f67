"""Integer weights in groups of inputs: weight[o, i] = scales[o, g] * (levels[o, i] - zeros[o, g]), g = g_idx[i]."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.common import checks
from rollout.kernels.formats import QuantFormat
from rollout.layers.quantization import MIN_GROUP, PackedMatrix
from rollout.weights.quantized.reader import Quantized, Settings

_BLOCK = 1 << 18  # weights dequantised at a time, so that temporaries stay in the cache
_GROUPS = (128, 64, 32, MIN_GROUP)  # of the engine's, which repeats the scales of a longer one
_SCALE_DTYPES = {"F16": "float16", "BF16": "bfloat16"}  # the others are read as float32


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
    return torch.arange(inputs, device="cpu") // (inputs if group_size == -1 else group_size)


def check_g_idx(name: str, g_idx: Tensor, groups: int) -> Tensor:
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise ValueError(f"{name} names groups outside the {groups} that have scales")
    return g_idx.long()


def in_groups(
    shape: tuple[int, int],
    bits: int,
    scale_dtype: str,
    read: Callable[[], tuple[Tensor, Tensor, Tensor]],
    read_g_idx: Callable[[], Tensor],
) -> Quantized:
    """`read` gives uint8 levels [out, in], and zeros and scales [out, groups]. `scale_dtype` is as in a header.

    The weight can stay packed if neighbours share their group, which under act-order they do not.
    """

    def dequantize() -> Tensor:
        return _dequantize(*read(), read_g_idx())

    g_idx = read_g_idx()
    sizes = (size for size in _GROUPS if shape[1] % size == 0 and (g_idx.view(-1, size) == g_idx[::size, None]).all())
    group = next(sizes, None)
    if group is None:
        return Quantized(shape, dequantize)
    format = QuantFormat(f"int{bits}", group, _SCALE_DTYPES.get(scale_dtype, "float32"))

    def pack() -> PackedMatrix:
        (levels, zeros, scales), dtype = read(), getattr(torch, format.scale_dtype)
        codes = levels if bits == 8 else levels[:, ::2] << 4 | levels[:, 1::2]
        pairs = torch.stack([scales.to(dtype), zeros.to(dtype)], -1)[:, read_g_idx()[:: format.group]]
        return PackedMatrix(shape, format, codes, pairs.flatten(1))

    return Quantized(shape, dequantize, str(format), pack)


def _dequantize(levels: Tensor, zeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
    zeros, scales = zeros.float().contiguous(), scales.float().contiguous()
    weight = torch.empty(levels.shape, dtype=torch.float32)
    step = max(_BLOCK // len(g_idx), 1)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        block = weight[rows].copy_(levels[rows])
        index = g_idx.expand_as(block)
        block.sub_(zeros[rows].gather(1, index)).mul_(scales[rows].gather(1, index))
    return weight
