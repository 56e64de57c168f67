"""Merges the KV splits of attention by their log-sum-exp (LSE), which is kept in base 2."""

from __future__ import annotations

import triton
import triton.language as tl

from rollout.kernels.launch_triton import LOG2_E, NEVER, masked_if, pdl_wait


@triton.jit
def merge(
    merged: tl.tensor, row_max: tl.tensor, total: tl.tensor, values: tl.tensor, lse: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in one more segment. One in which nothing is visible changes no bit."""
    new_max = tl.maximum(row_max, lse)
    share, alpha = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
    return merged * alpha[:, None] + values * share[:, None], new_max, total * alpha + share


@triton.jit
def merge_sink(
    merged: tl.tensor, row_max: tl.tensor, total: tl.tensor, sinks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As a last segment, whose value is zero."""
    return merge(merged, row_max, total, tl.zeros_like(merged), sinks.to(tl.float32) * LOG2_E)


@triton.jit
def _merge_kv_splits(
    kv_splits: tl.tensor,
    lses: tl.tensor,
    first_splits: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    first, end = tl.load(first_splits + token), tl.load(first_splits + token + 1)
    # A prompt's token has no splits, and keeps its output. Padding gets zeros.
    written = masked_if((end > first) | (tl.load(positions + token) < 0), heads < HEADS)
    pdl_wait(USE_PDL)
    row_max = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    merged = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_SPLITS):
        if BATCH_INVARIANT:  # one by one, as in prefill. They are spelt out, so that the loads go together
            for split in tl.static_range(BLOCK_SPLITS):
                lines, inside = (start + split) * HEADS + heads, masked_if(start + split < end, heads < HEADS)
                values = tl.load(kv_splits + lines[:, None] * DIM + dims, inside[:, None] & (dims < DIM), other=0.0)
                merged, row_max, total = merge(merged, row_max, total, values, tl.load(lses + lines, inside, NEVER))
        else:
            splits = start + tl.arange(0, BLOCK_SPLITS)[:, None]
            lines, inside = splits * HEADS + heads[None, :], (splits < end) & (heads[None, :] < HEADS)
            lse = tl.load(lses + lines, inside, NEVER)
            values = tl.load(kv_splits + lines[:, :, None] * DIM + dims, inside[:, :, None] & (dims < DIM), other=0.0)
            new_max = tl.maximum(row_max, tl.max(lse, 0))
            shares, alpha = tl.exp2(lse - new_max[None, :]), tl.exp2(row_max - new_max)
            total = total * alpha + tl.sum(shares, 0)
            merged = merged * alpha[:, None] + tl.sum(values * shares[:, :, None], 0)
            row_max = new_max
    if sinks is not None:
        merged, row_max, total = merge_sink(merged, row_max, total, tl.load(sinks + heads, heads < HEADS, 0.0))
    merged *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(out + (token * HEADS + heads[:, None]) * DIM + dims, merged, written[:, None] & (dims < DIM))
