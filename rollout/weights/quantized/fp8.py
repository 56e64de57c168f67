"""FP8 as DeepSeek and Qwen publish it. Each block of a weight is multiplied by its scale, despite that one's name:

weight            fp8   [..., out, in]
weight_scale_inv  float [..., out / block rows, in / block columns], rounded up

Without a weight_block_size, each matrix has one scale, which may also be called weight_scale.
"""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from rollout.common import checks
from rollout.layers.quantization import BLOCK_FP8
from rollout.layers.quantization import FP8 as ROW_FP8
from rollout.weights.quantized.reader import FLOATS, Parts, Quantized, Settings, ceil_div, only

FP8 = ("F8_E4M3", "F8_E5M2")

Block = tuple[int, int]  # the rows and columns that share a scale; -1 for all
WHOLE: Block = (-1, -1)


class Fp8:
    method: ClassVar[str] = "fp8"
    format = "fp8"

    def __init__(self, settings: Settings) -> None:
        only(settings, "expert_dtype", "fp8")
        size = settings.get("weight_block_size")
        self._block = WHOLE if size is None else read_block("weight_block_size", size)

    def find(self, parts: Parts) -> dict[str, Quantized]:
        names = [name for name, header in parts.left.items() if header.dtype in FP8]
        found = {}
        for name in dict.fromkeys([*names, *parts.stems("_scale_inv")]):
            older = self._block == WHOLE and f"{name}_scale" in parts.left
            found[name] = take_fp8(parts, name, f"{name}_scale" if older else f"{name}_scale_inv", self._block)
            layer = name.removesuffix(".weight")
            parts.drop([f"{layer}.input_scale", f"{layer}.activation_scale", f"{name}_activation_scale"])
        return found


def read_block(name: str, value: Any) -> Block:
    rows, columns = (checks.integer(name, size, low=1) for size in checks.listing(name, value, 2))
    return rows, columns


def count_blocks(block: Block, rows: int, columns: int) -> tuple[int, int]:
    return 1 if block[0] == -1 else ceil_div(rows, block[0]), 1 if block[1] == -1 else ceil_div(columns, block[1])


def take_fp8(parts: Parts, name: str, scale_name: str, block: Block) -> Quantized:
    is_e4m3 = name in parts.left and parts.left[name].dtype == FP8[0]
    shape = parts.take(name, FP8)
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {list(shape)}, but only matrices are read from FP8")
    *experts, rows, columns = shape
    grid = (*experts, *count_blocks(block, rows, columns))
    squeezed = [tuple(experts), (*experts, 1)] if block == WHOLE else []
    parts.take(scale_name, (*FLOATS, "F8_E8M0"), grid, *squeezed)
    height, width = rows if block[0] == -1 else block[0], columns if block[1] == -1 else block[1]

    def dequantize() -> Tensor:
        weight = parts.read(name).float()
        scales = parts.read(scale_name).float().view(grid).repeat_interleave(min(height, rows), -2)[..., :rows, :]
        for strip, scale in zip(weight.split(width, -1), scales.split(1, -1), strict=True):
            strip.mul_(scale)
        return weight

    format = ROW_FP8 if block[1] == -1 else BLOCK_FP8
    fits = is_e4m3 and (width >= columns or width % format.group == 0)  # no group of the engine's spans two scales
    return Quantized(shape, dequantize, str(format) if fits else None)
