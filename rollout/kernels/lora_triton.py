"""The Triton twin of `lora`. A fused projection takes the product with B into its own sum, through `raised`."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import lora
from rollout.kernels.launch_triton import await_inputs, launch_options, masked_if, prefetch
from rollout.kernels.lora import LowRank

RANK = tl.constexpr(lora.RANK)
_LANES = 4  # programs that share the planes
_SPLIT_TOKENS = 256  # up to this many, several programs share the columns of A, and each leaves a share of the sum
_UNUSED = {
    "table": None,
    "lowered": None,
    "middle": 0,
    "second": 0,
    "third": 0,
    "stride": 0,
    "LOW_PARTS": 0,
    "SHARES": 0,
}


def scratch_size(tokens: int) -> int:
    return max(tokens, 2 * _SPLIT_TOKENS) * 3 * lora.RANK


@triton.jit
def _plane(table: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(table + 2 + 2 * index).to(like.dtype, bitcast=True), 16)


@triton.jit
def _fetch(start: tl.tensor, cells: tl.tensor, me: tl.tensor, programs: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Start a matrix on its way into the cache, in pieces of 2048 cells that the programs share."""
    if OVERLAP:
        first = (tl.arange(0, 128) * programs + me) * 2048
        size = tl.minimum(cells - first, 2048) * (start.dtype.element_ty.primitive_bitwidth // 8)
        prefetch((start + first).to(tl.int64), size, OVERLAP)


@triton.jit(do_not_specialize=["count"])
def _lower(
    x: tl.tensor, table: tl.tensor, rows: tl.tensor, adapters: tl.tensor, lowered: tl.tensor,
    count: int, inputs: int, start: int, end: int, stride: int,
    PARTS: tl.constexpr, SHARES: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    part, share = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS
    tokens, ranks = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), part * RANK + tl.arange(0, RANK)
    real, planes = tokens < count, tl.load(table).to(tl.int32)
    own = tl.load(adapters + tl.load(rows + tokens, real, 0), real, -1)
    span = tl.cdiv(tl.cdiv(inputs, DEPTH), SHARES) * DEPTH
    if tl.program_id(0) == 0:
        for index in range(tl.program_id(2), planes, tl.num_programs(2)):
            _fetch(_plane(table, index, x) + start, end - start, tl.program_id(1), tl.num_programs(1), OVERLAP)
    await_inputs(OVERLAP)
    for index in range(tl.program_id(2), planes, tl.num_programs(2)):
        a, mine = _plane(table, index, x) + start, own == tl.load(table + 3 + 2 * index)
        total = tl.zeros([TOKENS, RANK], tl.float32)
        for at in range(share * span, tl.minimum((share + 1) * span, inputs), DEPTH):
            columns = at + tl.arange(0, DEPTH)[None, :]
            left = tl.load(x + tokens[:, None].to(tl.int64) * inputs + columns, mine[:, None] & (columns < inputs), 0.0)
            right = tl.load(a + ranks[:, None] * inputs + columns, columns < inputs, 0.0)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        cells = (share * count + tokens[:, None]) * (PARTS * RANK) + ranks[None, :]
        tl.store(lowered + index * stride + cells, total, real[:, None])


@triton.jit
def _factors(
    table: tl.tensor, index: tl.tensor, planes: tl.tensor, cells: tl.tensor, own: tl.tensor,
    shares: tl.tensor, present: tl.tensor, stride: tl.tensor, gap: tl.tensor, SHARES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A plane's tile of B, and the sum of the shares that `lower` left for it. Zeros after the last plane."""
    own, present = masked_if(index < planes, own), masked_if(index < planes, present)
    b = tl.load(_plane(table, tl.minimum(index, planes - 1), shares) + cells, own, 0.0)
    low = tl.load(shares + index * stride, present, 0.0).to(tl.float32)
    for share in tl.static_range(1, SHARES):
        low += tl.load(shares + index * stride + share * gap, present, 0.0)
    return b, low.to(b.dtype)


@triton.jit
def raised(
    y: tl.tensor, tokens: tl.tensor, lines: tl.tensor, count: tl.tensor, table: tl.tensor, lowered: tl.tensor,
    middle: tl.tensor, second: tl.tensor, third: tl.tensor, stride: tl.tensor,
    PARTS: tl.constexpr, SHARES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`y` [tokens, lines] with the adapters' term, from what `lower` left."""
    WIDTH: tl.constexpr = RANK * (4 if PARTS == 3 else PARTS)
    ranks = tl.arange(0, WIDTH)
    part = (lines >= second).to(tl.int32) + (lines >= third).to(tl.int32)
    present = (tokens[:, None] < count) & (ranks[None, :] < PARTS * RANK)
    cells, own = middle + lines[:, None] * RANK + ranks[None, :] % RANK, part[:, None] == ranks[None, :] // RANK
    shares, gap = lowered + tokens[:, None] * (PARTS * RANK) + ranks[None, :], count * (PARTS * RANK)
    planes = tl.load(table).to(tl.int32)
    next_b, next_low = _factors(table, 0, planes, cells, own, shares, present, stride, gap, SHARES)
    for index in tl.range(0, planes, num_stages=1):  # the wait for a plane takes longer than its product
        b, low = next_b, next_low
        next_b, next_low = _factors(table, index + 1, planes, cells, own, shares, present, stride, gap, SHARES)
        if tokens.shape[0] <= 16:  # as in the product itself, the tall tile is the left one
            y = tl.trans(tl.dot(b, tl.trans(low), tl.trans(y), input_precision="ieee"))
        else:
            y = tl.dot(low, tl.trans(b), y, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["count"])
def _raise(
    out: tl.tensor, count: int, outputs: int,
    table: tl.tensor, lowered: tl.tensor, middle: int, second: int, third: int, stride: int,
    LOW_PARTS: tl.constexpr, SHARES: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    lines, tokens = tl.program_id(0) * LINES + tl.arange(0, LINES), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    cells = out + tokens[:, None].to(tl.int64) * outputs + lines[None, :]
    inside = (tokens[:, None] < count) & (lines[None, :] < outputs)
    y, lines = tl.load(cells, inside, 0.0).to(tl.float32), tl.minimum(lines, outputs - 1)
    y = raised(y, tokens, lines, count, table, lowered, middle, second, third, stride, LOW_PARTS, SHARES)
    tl.store(cells, y, inside)


def lower(x: Tensor, low_rank: LowRank | None, fixed: bool = False) -> dict[str, Any]:
    """Multiply by A, and return the arguments with which the next kernel can call `raised`."""
    if low_rank is None:
        return _UNUSED
    (planes, place, _), count = low_rank, len(x)
    parts, few, stride = len(place.parts), count <= _SPLIT_TOKENS, planes.lowered.stride(0)
    shares, tokens, depth = (4 if parts == 1 else 2, 16, 512 // x.itemsize) if few else (1, 64, 256 // x.itemsize)
    shares = 1 if fixed else shares
    _lower[(triton.cdiv(count, tokens), parts * shares, _LANES)](
        x, planes.table, planes.rows, planes.adapters, planes.lowered, count, place.inputs,
        place.start, place.end, stride,
        PARTS=parts, SHARES=shares, TOKENS=tokens, DEPTH=depth, num_stages=4, **launch_options(x.device),
    )  # fmt: skip
    second, third = place.bounds
    return {
        "table": planes.table, "lowered": planes.lowered, "middle": place.middle, "second": second, "third": third,
        "stride": stride, "LOW_PARTS": parts, "SHARES": shares,
    }  # fmt: skip


def add(x: Tensor, low_rank: LowRank, out: Tensor) -> None:
    (count, outputs), arguments = out.shape, lower(x, low_rank)
    _raise[(triton.cdiv(outputs, 128), triton.cdiv(count, 64))](
        out, count, outputs, **arguments, TOKENS=64, LINES=128, **launch_options(x.device)
    )
