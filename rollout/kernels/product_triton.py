"""The matrix product inside the fused projections, and how it is cut into tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.launch_triton import prefetch
from rollout.kernels.layers import LINE_PADDING

FEW_TOKENS = 16
PIECE = tl.constexpr(8192)  # bytes in one request to prefetch


class Tiling(NamedTuple):
    """One program's share. The choices below come from sweeps over whole layers on an H100."""

    tokens: int
    lines: int  # of the weights
    depth: int  # columns at a time
    stages: int
    warp_split: int = 1  # the warps take a slice of the columns each, because the lines are too few to share
    split: int = 1  # programs that share the columns; the last to finish adds up

    @property
    def boxes(self) -> bool:
        """Whether the tensor memory accelerator fetches the tiles."""
        return self.tokens >= 64

    def programs(self, count: int, outputs: int) -> int:
        return int(triton.cdiv(count, self.tokens) * triton.cdiv(outputs, self.lines) * self.split)


def gated_tiling(count: int, outputs: int, processors: int) -> Tiling:
    """The widest product of a layer. Its programs are small enough for two to share a processor."""
    if count > FEW_TOKENS:
        tiling = Tiling(64, 128, 64, 4)
        return tiling if count <= 64 or tiling.programs(count, outputs) <= 2 * processors else Tiling(128, 128, 64, 3)
    tiling = Tiling(8 if count <= 8 else 16, 64, 128, 4)
    if tiling.programs(count, outputs) <= 2 * processors:
        return tiling
    return Tiling(8, 16, 512, 4, warp_split=4) if count <= 8 else tiling._replace(stages=6)


def tiling(count: int, outputs: int, inputs: int, processors: int, *, may_split: bool) -> Tiling:
    """A program for about every processor, and deep enough to feed it."""
    deep = may_split and inputs > 2 * outputs
    if count <= 8:
        return Tiling(8, 16, 256, 6, warp_split=4)
    if count <= FEW_TOKENS:
        return Tiling(16, 64, 128, 4, split=4 if deep else 2) if may_split else Tiling(16, 64, 128, 6)
    finest = Tiling(64, 64, 64, 6, split=4) if deep else Tiling(64, 32, 128, 5)
    for choice in (finest, Tiling(64, 64, 128, 6), Tiling(64, 128, 128, 4)):
        if choice.programs(count, outputs) <= processors:
            return choice
    return Tiling(64, 128, 64, 4)


def fixed_tiling(count: int, outputs: int, processors: int, boxes: bool) -> Tiling:
    """Nothing is split: each sum runs through the columns in their order, which gives the same bits with any tile."""
    if not boxes:
        return Tiling(16 if count <= 16 else 32, 64, 64, 3)
    if count <= FEW_TOKENS:
        tokens = 8 if count <= 8 else 16
        return Tiling(tokens, 16, 256, 6) if outputs <= 32 * processors else Tiling(tokens, 64, 128, 4)
    for choice in (Tiling(64, 32, 128, 5), Tiling(64, 64, 128, 6), Tiling(64, 128, 128, 4)):
        if choice.programs(count, outputs) <= processors:
            return choice
    return gated_tiling(count, outputs, processors)


def operands(x: Tensor, weight: Tensor, t: Tiling, half: int, run: int) -> tuple[object, object]:
    """What `multiply` takes. Lines that are `half` apart are paired, if it is not 0, in runs of `run`."""
    if not t.boxes:
        return x, weight
    # Boxes that reach past the end are slow, so they read the padding instead.
    shape = [triton.cdiv(len(x), LINE_PADDING) * LINE_PADDING, x.shape[1]]
    tokens = TensorDescriptor(x, shape, list(x.stride()), [t.tokens, t.depth])
    if not half:
        return tokens, TensorDescriptor.from_tensor(weight, [t.lines, t.depth])
    (outputs, inputs), box = weight.shape, [t.lines // run, run, t.depth]
    return tokens, TensorDescriptor(weight, [outputs // half, half, inputs], [half * inputs, inputs, 1], box)


@triton.jit
def multiply(
    x: tl.tensor, weight: tl.tensor, lines: tl.tensor, start: tl.tensor, end: tl.tensor,
    count: tl.tensor, inputs: tl.tensor,
    TOKENS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, WARP_SPLIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TOKENS, LINES] over columns `start:end`. The weights are the left operand, whose tile is the tall one."""
    tokens = tl.arange(0, TOKENS)
    if WARP_SPLIT == 1:
        across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
        lines, tokens = lines[:, None], tokens[None, :]
        total = tl.zeros([LINES, TOKENS], tl.float32)
    else:
        slices, columns = tl.arange(0, WARP_SPLIT) * (DEPTH // WARP_SPLIT), tl.arange(0, DEPTH // WARP_SPLIT)
        across, down = slices[:, None, None] + columns[None, None, :], slices[:, None, None] + columns[None, :, None]
        lines, tokens = lines[None, :, None], tokens[None, None, :]
        total = tl.zeros([WARP_SPLIT, LINES, TOKENS], tl.float32)
    for at in range(start, end, DEPTH):
        left = tl.load(weight + lines * inputs + at + across, at + across < inputs, 0.0, eviction_policy="evict_first")
        right = tl.load(x + tokens * inputs + at + down, (at + down < inputs) & (tokens < count), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if WARP_SPLIT > 1:
        total = tl.sum(total, 0)
    return tl.trans(total)


@triton.jit
def multiply_boxes(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, block: tl.tensor, tile: tl.tensor,
    start: tl.tensor, end: tl.tensor,
    TOKENS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same for one block of many tokens. Paired lines come out side by side."""
    total, pair = tl.zeros([TOKENS, LINES], tl.float32), tile * (LINES // 2)
    for at in range(start, end, DEPTH):
        if HALF:
            right = tl.reshape(weight.load([pair // HALF * 2, pair % HALF, at]), [LINES, DEPTH])
        else:
            right = weight.load([tile * LINES, at])
        total = tl.dot(x.load([block * TOKENS, at]), tl.trans(right), total)
    if HALF:
        total = tl.permute(tl.reshape(total, [TOKENS, LINES // (2 * RUN), 2, RUN]), 0, 1, 3, 2)
    return tl.reshape(total, [TOKENS, LINES])


@triton.jit
def fetch_ahead(weight: tl.tensor, first: tl.tensor, end: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Start pieces `first:end` of a later product's weights on their way. All programs share the work."""
    if OVERLAP:
        piece = tl.arange(0, 128) * tl.num_programs(0) + tl.program_id(0)
        piece = first + piece * tl.num_programs(1) + tl.program_id(1)
        prefetch(weight.to(tl.int64) + piece.to(tl.int64) * PIECE, tl.where(piece < end, PIECE, 0), OVERLAP)
