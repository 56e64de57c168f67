"""The selective scan in Triton. A program has one head of one row, and keeps its state in registers.

As with the gated delta rule, prompts go by chunks on tensor cores, except in fp32 and in batch-invariant mode.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gated_delta.triton import softplus
from rollout.kernels.launch_triton import NEVER, launch_options, masked_if, pdl_wait
from rollout.kernels.mamba2.reference import Scan
from rollout.kernels.sequences import Sequences
from rollout.kernels.short_conv.triton import span_of
from rollout.kernels.tables import StepTokens

_CHUNK = 16


@triton.jit
def _chunk(
    state: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, step: tl.tensor, rate: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`x` and the result are [head_dim, SIZE], `b` and `c` [SIZE, state_dim]. Padding has a step of zero."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    total = tl.cumsum(rate * step, 0)
    last = tl.min(total)
    decay = tl.exp(tl.where(i <= j, total[None, :] - total[:, None], NEVER))  # from token i to token j
    scores = tl.dot(b, tl.trans(c)) * decay * step[:, None]
    mixed = tl.exp(total)[None, :] * tl.dot(state.to(c.dtype), tl.trans(c))
    mixed = tl.dot(x, scores.to(x.dtype), mixed)
    remaining = (x * (step * tl.exp(last - total))[None, :]).to(b.dtype)
    return mixed, tl.dot(remaining, b, state * tl.exp(last))


@triton.jit(do_not_specialize=["table_stride"])
def _selective_scan(
    convolved: tl.tensor,
    dt: tl.tensor,
    a_log: tl.tensor,
    d: tl.tensor,
    dt_bias: tl.tensor,
    dt_min: float,
    dt_max: float,
    states: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    listed: tl.tensor,
    out: tl.tensor,
    DECODE: tl.constexpr,
    STEP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """It takes STEP tokens at a time."""
    WIDTH: tl.constexpr = HEADS * DIM + 2 * GROUPS * STATE_DIM
    pdl_wait(USE_PDL)
    head, program = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    dims, columns = tl.arange(0, BLOCK_DIM)[:, None], tl.arange(0, STATE_DIM)[None, :]
    cells = (head * DIM + dims) * STATE_DIM + columns
    in_state = tl.broadcast_to(dims < DIM, BLOCK_DIM, STATE_DIM)
    b_columns = HEADS * DIM + head // (HEADS // GROUPS) * STATE_DIM + columns
    rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
    skip, shift = tl.load(d + head).to(tl.float32), tl.load(dt_bias + head).to(tl.float32)
    for span in range(program, program + 1 if DECODE else tl.load(listed), tl.num_programs(0) // HEADS):
        first, start, end = span_of(span, listed, positions, DECODE)
        if start >= 0:
            slots = table + tl.load(rows + first) * table_stride
            own = states + tl.load(slots).to(tl.int64) * STATE_STRIDE + cells
            state = tl.load(own, masked_if(start > 0, in_state), 0.0)
            for at in range(start // STEP * STEP, end, STEP):
                position = at + tl.arange(0, STEP)
                real = (position >= start) & (position < end)
                token = first + position - start
                step = softplus(tl.load(dt + token * DT_STRIDE + head, real, 0.0).to(tl.float32) + shift)
                step = tl.where(real, tl.where(step < dt_min, dt_min, tl.where(step > dt_max, dt_max, step)), 0.0)
                in_head = real[None, :] & (dims < DIM)
                x = tl.load(convolved + token[None, :] * WIDTH + head * DIM + dims, in_head, 0.0)
                bs = convolved + token[:, None] * WIDTH + b_columns
                b, c = tl.load(bs, real[:, None], 0.0), tl.load(bs + GROUPS * STATE_DIM, real[:, None], 0.0)
                if STEP > 1:
                    mixed, state = _chunk(state, x, b, c, step, rate, STEP)
                else:
                    state = state * tl.exp(rate * step)[None, :] + (x * step[None, :]) * b
                    mixed = tl.sum(state * c, 1, keep_dims=True)
                tl.store(out + (token[None, :] * HEADS + head) * DIM + dims, mixed + skip * x, in_head)
                reached = at + STEP
                if tl.where(reached <= end, reached % PAGE, 1) == 0:
                    checkpoint = tl.load(slots + reached // PAGE).to(tl.int64)
                    if checkpoint >= 0:
                        tl.store(states + checkpoint * STATE_STRIDE + cells, state, in_state)
            tl.store(own, state, in_state)


def selective_scan(
    convolved: Tensor, dt: Tensor, scan: Scan, states: Tensor, tokens: StepTokens, plan: Sequences, out: Tensor
) -> None:
    _, heads, dim, state_dim = states.shape
    chunked = not plan.batch_invariant and convolved.itemsize == 2 and min(plan.page_size, state_dim) >= _CHUNK
    for decode, programs in ((True, plan.decoding), (False, plan.programs)):
        if programs:
            _selective_scan[(programs * heads,)](
                convolved,
                dt,
                scan.a_log,
                scan.d,
                scan.dt_bias,
                *scan.dt_limits,
                states,
                tokens.rows,
                tokens.positions,
                plan.slots,
                plan.slots.stride(0),
                plan.listed,
                out,
                DECODE=decode,
                STEP=_CHUNK if chunked and not decode else 1,
                HEADS=heads,
                GROUPS=(convolved.shape[1] - heads * dim) // (2 * state_dim),
                DIM=dim,
                STATE_DIM=state_dim,
                BLOCK_DIM=max(16, triton.next_power_of_2(dim)),
                DT_STRIDE=dt.stride(0),
                STATE_STRIDE=states.stride(0),
                PAGE=plan.page_size,
                num_warps=8 if dim * state_dim > 64 * 128 else 4,
                num_stages=1,
                **launch_options(out.device, fp_fusion=not plan.batch_invariant),
            )
