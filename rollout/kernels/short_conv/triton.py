"""The short convolution in Triton. A program has some channels of one row, and takes its tokens in blocks."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import launch_options, masked_if, pdl_wait
from rollout.kernels.sequences import Sequences
from rollout.kernels.short_conv.reference import Conv
from rollout.kernels.tables import StepTokens

_BLOCK_CHANNELS = 128


@triton.jit
def span_of(
    index: tl.tensor, listed: tl.tensor, positions: tl.tensor, DECODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token of a span, or of a decoding row; its first position, or -1; and the position after its last."""
    if DECODE:
        start = tl.where(index < tl.load(listed + 1), tl.load(positions + index), -1)
        return tl.cast(index, tl.int64), start, start + 1
    else:
        first = tl.load(listed + 2 + 2 * index)
        start = tl.load(positions + first)
        return first.to(tl.int64), start, start + tl.load(listed + 3 + 2 * index)


@triton.jit
def _input(
    x: tl.tensor,
    ring: tl.tensor,
    channels: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """From this step's tokens, which begin at `start`, or from the ring. Zero at a negative position."""
    position, channels = tl.broadcast(position, channels)
    cells, is_new = x + (position - start).to(tl.int64) * STRIDE + channels, (position >= start) & (channels < CHANNELS)
    new = tl.load(cells, is_new, 0.0)
    if GATED:  # rounded as in the ring
        new = (new.to(tl.float32) * tl.load(cells + 2 * CHANNELS, is_new, 0.0)).to(new.dtype)
    is_old = (position >= 0) & (position < start) & (channels < CHANNELS)
    return new.to(tl.float32) + tl.load(ring + tl.maximum(position, 0) % TAPS * CHANNELS + channels, is_old, 0.0)


@triton.jit(do_not_specialize=["table_stride"])
def _short_conv(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rings: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    listed: tl.tensor,
    out: tl.tensor,
    DECODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    PAGE: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    program, channels = tl.program_id(0), tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = channels < CHANNELS
    for span in range(program, program + 1 if DECODE else tl.load(listed), tl.num_programs(0)):
        first, start, end = span_of(span, listed, positions, DECODE)
        if start >= 0:
            slots = table + tl.load(rows + first) * table_stride
            x, ring = projected + first * STRIDE, rings + tl.load(slots).to(tl.int64) * RING_STRIDE
            for at in range(0, end - start, BLOCK_TOKENS):
                offset = (at + tl.arange(0, BLOCK_TOKENS)[:, None]).to(tl.int64)
                real = (offset < end - start) & inside
                position = tl.where(offset < end - start, start + offset, -1)
                y = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
                for back in tl.static_range(TAPS):
                    tap = tl.load(weight + channels * TAPS + TAPS - 1 - back, inside, 0.0)
                    y += _input(x, ring, channels, position - back, start, CHANNELS, STRIDE, TAPS, GATED) * tap
                if bias is not None:
                    y += tl.load(bias + channels, inside, 0.0)
                y *= tl.load(x + offset * STRIDE + CHANNELS + channels, real, 0.0) if GATED else tl.sigmoid(y)
                tl.store(out + (first + offset) * CHANNELS + channels, y, real)
            for pages in range(start // PAGE + 1, end // PAGE + 1):
                checkpoint = tl.load(slots + pages).to(tl.int64)
                if checkpoint >= 0:
                    for back in tl.static_range(1, TAPS):
                        kept = pages * PAGE - back
                        values = _input(x, ring, channels, kept, start, CHANNELS, STRIDE, TAPS, GATED)
                        copy = rings + checkpoint * RING_STRIDE + (kept + TAPS) % TAPS * CHANNELS
                        tl.store(copy + channels, values, inside)
            tl.debug_barrier()  # other threads may still be reading the ring
            for back in tl.static_range(1, 2 if DECODE else TAPS):
                kept = end - back
                values = _input(x, ring, channels, tl.maximum(kept, start), start, CHANNELS, STRIDE, TAPS, GATED)
                tl.store(ring + (kept + TAPS) % TAPS * CHANNELS + channels, values, masked_if(kept >= start, inside))


def short_conv(x: Tensor, conv: Conv, ring: Tensor, tokens: StepTokens, plan: Sequences, out: Tensor) -> None:
    channels, _, taps = conv.weight.shape
    for decode, programs in ((True, plan.decoding), (False, plan.programs)):
        block = 4 * _BLOCK_CHANNELS if decode else _BLOCK_CHANNELS
        if programs:
            _short_conv[(programs, triton.cdiv(channels, block))](
                x,
                conv.weight,
                conv.bias,
                ring,
                tokens.rows,
                tokens.positions,
                plan.slots,
                plan.slots.stride(0),
                plan.listed,
                out,
                DECODE=decode,
                CHANNELS=channels,
                STRIDE=x.stride(0),
                TAPS=taps,
                GATED=conv.gated,
                PAGE=plan.page_size,
                RING_STRIDE=ring.stride(0),
                BLOCK_TOKENS=1 if decode else 16,
                BLOCK_CHANNELS=block,
                num_stages=1,
                **launch_options(out.device, fp_fusion=not plan.batch_invariant),
            )
