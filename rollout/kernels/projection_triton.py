"""Matrix products for a few tokens, with the norm, the activation and the residual fused in.

With few tokens a product only streams its weights, and the time between kernels matters as much as the kernels. A
norm needs a whole line, which no program has. So the product that updates the residual leaves it scaled by the norm's
weight, beside each program's sum of squares, and the next product applies the one factor that is missing.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import await_inputs, overlap, prefetch, processors, shared_memory
from rollout.kernels.layers import Linear, Norm, Normed, Scratch

MAX_TOKENS = 64
PIECE = tl.constexpr(8192)  # bytes in one request to prefetch
PLAIN, GATED, ADDED = map(tl.constexpr, range(3))
SHRINK = tl.constexpr(2.0**-4)  # keeps a line that is scaled but not yet normed within float16


class Tiling(NamedTuple):
    lines: int  # of the weights, for one program
    depth: int  # columns at a time
    stages: int
    warp_split: int = 1  # the warps take a slice of the columns each, because the lines are too few to share
    split: int = 1  # programs that share the columns; the last to finish adds up


def _tiling(kind: tl.constexpr, tokens: int, outputs: int, inputs: int, processors: int) -> Tiling:
    """From sweeps over whole layers on an H100: a program for about every processor, and deep enough to feed it."""
    tiles = triton.cdiv(outputs, 64)
    if kind is GATED:
        if tiles <= 2 * processors:  # all run at once, if they are small enough to share a processor
            return Tiling(64, 64, 6) if tokens == 64 else Tiling(64, 128, 4)
        return Tiling(16, 512, 4, warp_split=4) if tokens == 8 else Tiling(64, 128, 6)
    if tokens == 8:
        return Tiling(16, 256, 6, warp_split=4)
    if kind is PLAIN:
        return Tiling(64, 128, 6)
    return Tiling(64, 128, 4, split=4 if inputs > 2 * outputs and (tokens < 64 or 4 * tiles <= processors) else 2)


def fits(scratch: Scratch) -> bool:
    """The same answer for all products of a step, because each finishes the norm of the one before."""
    x = scratch.normed
    return len(x) <= MAX_TOKENS and x.itemsize == 2 and shared_memory(x.device) >= 200_000


def scratch_size(hidden: int) -> tuple[int, int, int]:
    """Cells for `Scratch.squares`, `.partial` and `.arrivals`."""
    tiles = triton.cdiv(hidden, 64)
    return tiles * MAX_TOKENS, tiles * 4 * MAX_TOKENS * 64, tiles


@triton.jit
def _multiply(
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
        total = tl.dot(left, right, total)
    if WARP_SPLIT > 1:
        total = tl.sum(total, 0)
    return tl.trans(total)


@triton.jit(do_not_specialize=["count", "parts", "pieces"])
def _project(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, norm: tl.tensor, normed: tl.tensor,
    squares: tl.tensor, partial: tl.tensor, arrivals: tl.tensor,
    count: int, width: int, inputs: int, parts: int, eps: float, ahead: tl.tensor, pieces: int,
    KIND: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, WARP_SPLIT: tl.constexpr,
    SPLIT: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [count, width]. The weights have that many lines, or twice as many if they are gated."""
    tile, tokens, index = tl.program_id(0), tl.arange(0, TOKENS), tl.arange(0, LINES)
    if KIND == GATED:  # a gate's line and then its partner's
        columns = tile * (LINES // 2) + tl.arange(0, LINES // 2)
        lines = tl.minimum(tile * (LINES // 2) + index // 2, width - 1) + index % 2 * width
    else:
        columns = tile * LINES + index
        lines = tl.minimum(columns, width - 1)
    cells, live = tokens[:, None] * width + columns[None, :], (tokens[:, None] < count) & (columns[None, :] < width)
    span = tl.cdiv(tl.cdiv(inputs, DEPTH), SPLIT) * DEPTH
    start = tl.program_id(1) * span
    if bias is not None:
        shift = tl.load(bias + lines).to(tl.float32)
    if KIND == ADDED:
        scale = tl.load(norm + lines).to(tl.float32) * SHRINK

    await_inputs(OVERLAP)
    if KIND == ADDED:
        residual = tl.load(out + cells, live, 0.0)
    else:
        part = tl.arange(0, PARTS)[:, None]
        sums = tl.load(squares + part * TOKENS + tokens[None, :], (part < parts) & (tokens[None, :] < count), 0.0)
    y = _multiply(
        x, weight, lines, start, tl.minimum(start + span, inputs), count, inputs, TOKENS, LINES, DEPTH, WARP_SPLIT
    )
    # Memory would now stand idle until the next product has its inputs.
    if OVERLAP:
        piece = (tl.arange(0, 128) * tl.num_programs(0) + tile) * SPLIT + tl.program_id(1)
        prefetch(ahead.to(tl.int64) + piece.to(tl.int64) * PIECE, tl.where(piece < pieces, PIECE, 0), OVERLAP)

    last = True
    if SPLIT > 1:
        shares = partial + (tile * SPLIT * TOKENS + tokens[:, None]) * LINES + index[None, :]
        tl.store(shares + tl.program_id(1) * (TOKENS * LINES), y, tokens[:, None] < count)
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == SPLIT - 1
        if last:
            y = tl.zeros([TOKENS, LINES], tl.float32)
            for share in tl.static_range(SPLIT):  # in a fixed order, whoever came last
                y += tl.load(shares + share * (TOKENS * LINES), tokens[:, None] < count, 0.0, cache_modifier=".cg")
            tl.store(arrivals + tile, 0)
    if last:
        if KIND != ADDED:
            y *= tl.where(parts > 0, tl.rsqrt(tl.sum(sums, 0) / inputs + eps) / SHRINK, 1.0)[:, None]
        if bias is not None:
            y += shift[None, :]
        if KIND == GATED:
            gate, up = tl.split(tl.reshape(y, [TOKENS, LINES // 2, 2]))
            tl.store(out + cells, gate * tl.sigmoid(gate) * up, live)
        elif KIND == ADDED:
            y = tl.where(live, y + residual, 0.0)
            tl.store(out + cells, y, live)
            tl.store(normed + cells, y * scale[None, :], live)
            tl.store(squares + tile * TOKENS + tokens, tl.sum(y * y, 1))
        else:
            tl.store(out + cells, y, live)


def _launch(
    kind: tl.constexpr, x: Normed, layer: Linear, out: Tensor, norm: Norm | None, scratch: Scratch, ahead: Tensor
) -> int:
    """Returns the number of tiles."""
    (count, width), (outputs, inputs) = out.shape, layer.weight.shape
    tokens = max(8, triton.next_power_of_2(count))
    t = _tiling(kind, tokens, outputs, inputs, processors(out.device))
    tiles = triton.cdiv(outputs, t.lines)
    parts = 1 if kind is ADDED else triton.cdiv(inputs, 16 if tokens == 8 else 64)  # of the product before
    # A small batch's attention leaves memory idle for longer than the gap between two products does.
    pieces = min(ahead.nbytes, (8 if kind is PLAIN and count <= 2 else 4) << 20) // PIECE.value
    assert x.parts <= parts
    _project[(tiles, t.split)](
        x.values, layer.weight, layer.bias, out, norm and norm.weight, scratch.normed,
        scratch.squares, scratch.partial, scratch.arrivals, count, width, inputs, x.parts, x.eps, ahead, pieces,
        KIND=kind, TOKENS=tokens, LINES=t.lines, DEPTH=t.depth, WARP_SPLIT=t.warp_split, SPLIT=t.split,
        PARTS=triton.next_power_of_2(parts), num_stages=t.stages, **overlap(out.device),
    )  # fmt: skip
    return tiles


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    _launch(PLAIN, x, layer, out, None, scratch, ahead)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    _launch(GATED, x, layer, out, None, scratch, ahead)


def add_and_norm(x: Tensor, layer: Linear, residual: Tensor, norm: Norm, scratch: Scratch, ahead: Tensor) -> Normed:
    return Normed(scratch.normed, _launch(ADDED, Normed(x), layer, residual, norm, scratch, ahead), norm.eps)
