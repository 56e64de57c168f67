"""LoRA's shrink and expand in Triton. A fused GEMM does the expand in its epilogue, through `expand_tile`."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import launch_options, masked_if, pdl_wait, prefetch
from rollout.kernels.lora import reference as lora
from rollout.kernels.lora.reference import LoRAArgs

RANK = tl.constexpr(lora.RANK)
_PROGRAMS_PER_TILE = 4  # programs that share the LoRA blocks
_SPLIT_TOKENS = 256  # up to this many, the shrink uses split-K
_UNUSED = {
    "table": None,
    "shrunk": None,
    "b_start": 0,
    "part_1_start": 0,
    "part_2_start": 0,
    "part_3_start": 0,
    "stride": 0,
    "LORA_PARTS": 0,
    "LORA_SPLITS": 0,
}


def scratch_size(tokens: int) -> int:
    return max(tokens, 2 * _SPLIT_TOKENS) * 4 * lora.RANK


@triton.jit
def lora_block_at(table: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(table + 2 + 2 * index).to(like.dtype, bitcast=True), 16)


@triton.jit
def _fetch(start: tl.tensor, elements: tl.tensor, me: tl.tensor, programs: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Start a matrix on its way into the cache, in pieces of 2048 elements that the programs share."""
    if USE_PDL:
        first = (tl.arange(0, 128) * programs + me) * 2048
        size = tl.minimum(elements - first, 2048) * (start.dtype.element_ty.primitive_bitwidth // 8)
        prefetch((start + first).to(tl.int64), size, USE_PDL)


@triton.jit(do_not_specialize=["count"])
def _lora_shrink(
    x: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    adapters: tl.tensor,
    shrunk: tl.tensor,
    count: int,
    inputs: int,
    start: int,
    end: int,
    stride: int,
    PARTS: tl.constexpr,
    LORA_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    part, split = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    ranks = part * RANK + tl.arange(0, RANK)
    real, num_blocks = tokens < count, tl.load(table).to(tl.int32)
    own = tl.load(adapters + tl.load(rows + tokens, real, 0), real, -1)
    span = tl.cdiv(tl.cdiv(inputs, BLOCK_K), LORA_SPLITS) * BLOCK_K
    if tl.program_id(0) == 0:
        for index in range(tl.program_id(2), num_blocks, tl.num_programs(2)):
            _fetch(lora_block_at(table, index, x) + start, end - start, tl.program_id(1), tl.num_programs(1), USE_PDL)
    pdl_wait(USE_PDL)
    for index in range(tl.program_id(2), num_blocks, tl.num_programs(2)):
        a = lora_block_at(table, index, x) + start
        mine = own == tl.load(table + 3 + 2 * index)
        total = tl.zeros([BLOCK_M, RANK], tl.float32)
        for at in range(split * span, tl.minimum((split + 1) * span, inputs), BLOCK_K):
            columns = at + tl.arange(0, BLOCK_K)[None, :]
            left = tl.load(x + tokens[:, None].to(tl.int64) * inputs + columns, mine[:, None] & (columns < inputs), 0.0)
            right = tl.load(a + ranks[:, None] * inputs + columns, columns < inputs, 0.0)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        offsets = (split * count + tokens[:, None]) * (PARTS * RANK) + ranks[None, :]
        tl.store(shrunk + index * stride + offsets, total, real[:, None])


@triton.jit
def _factors(
    table: tl.tensor,
    index: tl.tensor,
    num_blocks: tl.tensor,
    offsets: tl.tensor,
    own: tl.tensor,
    splits: tl.tensor,
    present: tl.tensor,
    stride: tl.tensor,
    gap: tl.tensor,
    LORA_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A block's tile of B, and the sum of the K splits that `lora_shrink` left for it. Zeros after the last block."""
    own = masked_if(index < num_blocks, own)
    present = masked_if(index < num_blocks, present)
    b = tl.load(lora_block_at(table, tl.minimum(index, num_blocks - 1), splits) + offsets, own, 0.0)
    shrunk_tile = tl.load(splits + index * stride, present, 0.0).to(tl.float32)
    for split in tl.static_range(1, LORA_SPLITS):
        shrunk_tile += tl.load(splits + index * stride + split * gap, present, 0.0)
    return b, shrunk_tile.to(b.dtype)


@triton.jit
def expand_tile(
    y: tl.tensor,
    tokens: tl.tensor,
    offs_n: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    shrunk: tl.tensor,
    b_start: tl.tensor,
    part_1_start: tl.tensor,
    part_2_start: tl.tensor,
    part_3_start: tl.tensor,
    stride: tl.tensor,
    PARTS: tl.constexpr,
    LORA_SPLITS: tl.constexpr,
) -> tl.tensor:
    """`y` [tokens, offs_n] with the adapters' term, from what `lora_shrink` left."""
    WIDTH: tl.constexpr = RANK * (4 if PARTS == 3 else PARTS)
    ranks = tl.arange(0, WIDTH)
    part = (offs_n >= part_1_start).to(tl.int32) + (offs_n >= part_2_start).to(tl.int32)
    if PARTS == 4:
        part += (offs_n >= part_3_start).to(tl.int32)
    present = (tokens[:, None] < count) & (ranks[None, :] < PARTS * RANK)
    offsets, own = b_start + offs_n[:, None] * RANK + ranks[None, :] % RANK, part[:, None] == ranks[None, :] // RANK
    splits, gap = shrunk + tokens[:, None] * (PARTS * RANK) + ranks[None, :], count * (PARTS * RANK)
    num_blocks = tl.load(table).to(tl.int32)
    next_b, next_shrunk = _factors(table, 0, num_blocks, offsets, own, splits, present, stride, gap, LORA_SPLITS)
    for index in tl.range(0, num_blocks, num_stages=1):  # the wait for a LoRA block takes longer than its GEMM
        b, shrunk_tile = next_b, next_shrunk
        next_b, next_shrunk = _factors(
            table, index + 1, num_blocks, offsets, own, splits, present, stride, gap, LORA_SPLITS
        )
        if tokens.shape[0] <= 16:  # as in the GEMM itself, the tall tile is the left one
            y = tl.trans(tl.dot(b, tl.trans(shrunk_tile), tl.trans(y), input_precision="ieee"))
        else:
            y = tl.dot(shrunk_tile, tl.trans(b), y, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["count"])
def _lora_expand(
    out: tl.tensor,
    count: int,
    outputs: int,
    table: tl.tensor,
    shrunk: tl.tensor,
    b_start: int,
    part_1_start: int,
    part_2_start: int,
    part_3_start: int,
    stride: int,
    LORA_PARTS: tl.constexpr,
    LORA_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    out_ptrs = out + tokens[:, None].to(tl.int64) * outputs + offs_n[None, :]
    inside = (tokens[:, None] < count) & (offs_n[None, :] < outputs)
    y = tl.load(out_ptrs, inside, 0.0).to(tl.float32)
    offs_n = tl.minimum(offs_n, outputs - 1)
    y = expand_tile(
        y,
        tokens,
        offs_n,
        count,
        table,
        shrunk,
        b_start,
        part_1_start,
        part_2_start,
        part_3_start,
        stride,
        LORA_PARTS,
        LORA_SPLITS,
    )
    tl.store(out_ptrs, y, inside)


def lora_shrink(x: Tensor, lora_args: LoRAArgs | None, batch_invariant: bool = False) -> dict[str, Any]:
    """Multiply by A, and return the arguments with which the next kernel can call `expand_tile`."""
    if lora_args is None:
        return _UNUSED
    (lora_blocks, place, _), count = lora_args, len(x)
    parts = len(place.parts)
    few = count <= _SPLIT_TOKENS
    stride = lora_blocks.shrunk.stride(0)
    splits, tokens, depth = (4 if parts == 1 else 2, 16, 512 // x.itemsize) if few else (1, 64, 256 // x.itemsize)
    splits = 1 if batch_invariant else splits
    _lora_shrink[(triton.cdiv(count, tokens), parts * splits, _PROGRAMS_PER_TILE)](
        x,
        lora_blocks.table,
        lora_blocks.rows,
        lora_blocks.adapters,
        lora_blocks.shrunk,
        count,
        place.inputs,
        place.start,
        place.end,
        stride,
        PARTS=parts,
        LORA_SPLITS=splits,
        BLOCK_M=tokens,
        BLOCK_K=depth,
        num_stages=4,
        **launch_options(x.device),
    )
    part_1_start, part_2_start, part_3_start = place.bounds
    return {
        "table": lora_blocks.table,
        "shrunk": lora_blocks.shrunk,
        "b_start": place.b_start,
        "part_1_start": part_1_start,
        "part_2_start": part_2_start,
        "part_3_start": part_3_start,
        "stride": stride,
        "LORA_PARTS": parts,
        "LORA_SPLITS": splits,
    }


def add(x: Tensor, lora_args: LoRAArgs, out: Tensor, batch_invariant: bool = False) -> None:
    (count, outputs), arguments = out.shape, lora_shrink(x, lora_args, batch_invariant)
    _lora_expand[(triton.cdiv(outputs, 128), triton.cdiv(count, 64))](
        out, count, outputs, **arguments, BLOCK_M=64, BLOCK_N=128, **launch_options(x.device)
    )
