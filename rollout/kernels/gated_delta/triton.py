"""The gated delta rule in Triton. A program has one value head of one row, and keeps its state in registers.

Decoding is recurrent. Prompts go by chunks, on tensor cores, in the model's 16 bits with an fp32 state. They go token
by token in fp32 models, on GPUs with little shared memory, and in batch-invariant mode, where one kernel does all.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gated_delta import reference
from rollout.kernels.gated_delta.reference import GatedDeltaShape, GatedDeltaWeights, RecurrentState
from rollout.kernels.launch_triton import NEVER, launch_options, masked_if, pdl_wait, shared_memory
from rollout.kernels.sequences import Sequences
from rollout.kernels.tables import StepTokens

DECODE, RECURRENT, CHUNKED = map(tl.constexpr, range(3))
L2_EPS = tl.constexpr(reference.L2_EPS)
_CHUNK = 16
_WARPS = {DECODE.value: 4, RECURRENT.value: 4, CHUNKED.value: 8}  # for a state of 128 x 128


@triton.jit
def _columns(
    head: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's q, k, v, z, b and a start."""
    GROUP: tl.constexpr = HV // HK
    key_head = head // GROUP
    if INTERLEAVED:
        q = key_head * (2 * DK + 2 * GROUP * DV)
        v = q + 2 * DK + head % GROUP * DV
        b = 2 * (HK * DK + HV * DV) + key_head * (2 * GROUP) + head % GROUP
        return q, q + DK, v, v + GROUP * DV, b, b + GROUP
    else:
        v = 2 * HK * DK + head * DV
        b = 2 * (HK * DK + HV * DV) + head
        return key_head * DK, (HK + key_head) * DK, v, v + HV * DV, b, b + HV


@triton.jit
def _input(
    x: tl.tensor,
    ring: tl.tensor,
    dims: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution's input at a position: from this step's tokens, which begin at `start`, or from the ring."""
    position, dims = tl.broadcast(position, dims)
    new = tl.load(x + (position - start).to(tl.int64) * WIDTH + dims, position >= start, 0.0)
    old = tl.load(ring + tl.maximum(position, 0) % TAPS * RING + dims, (position >= 0) & (position < start), 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit
def _convolve(
    x: tl.tensor,
    ring: tl.tensor,
    taps: tl.tensor,
    dims: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Zero at a negative position."""
    y = _input(x, ring, dims, position, start, WIDTH, RING, TAPS) * tl.load(taps + dims * TAPS + TAPS - 1)
    for back in tl.static_range(1, TAPS):
        tap = tl.load(taps + dims * TAPS + TAPS - 1 - back)
        y += _input(x, ring, dims, position - back, start, WIDTH, RING, TAPS) * tap
    return y * tl.sigmoid(y)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + L2_EPS)


@triton.jit
def _convolve_head(
    x: tl.tensor,
    ring: tl.tensor,
    conv: tl.tensor,
    columns: tl.tuple,
    channels: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    DK: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """q and k of length one, and v."""
    RING: tl.constexpr = 2 * DK + DV
    q = _convolve(x + columns[0], ring, conv + channels[0] * TAPS, keys, position, start, WIDTH, RING, TAPS)
    k = _convolve(x + columns[1], ring + DK, conv + channels[1] * TAPS, keys, position, start, WIDTH, RING, TAPS)
    v = _convolve(x + columns[2], ring + 2 * DK, conv + channels[2] * TAPS, values, position, start, WIDTH, RING, TAPS)
    return _unit(q), _unit(k), v


@triton.jit(do_not_specialize=["table_stride"])
def _convolve_spans(
    projected: tl.tensor,
    conv: tl.tensor,
    rings: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    listed: tl.tensor,
    convolved: tl.tensor,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TAPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For all tokens at once, which keeps it out of the chunks' serial loop."""
    WIDTH: tl.constexpr = 2 * (HK * DK + HV * DV + HV)
    RING: tl.constexpr = 2 * DK + DV
    pdl_wait(USE_PDL)
    head = tl.program_id(0) % HV
    columns = _columns(head, HK, HV, DK, DV, INTERLEAVED)
    channels = _columns(head, HK, HV, DK, DV, False)
    keys, values = tl.arange(0, DK)[None, :], tl.arange(0, DV)[None, :]
    for span in range(tl.program_id(0) // HV, tl.load(listed), tl.num_programs(0) // HV):
        first, count = tl.load(listed + 2 + 2 * span).to(tl.int64), tl.load(listed + 3 + 2 * span)
        start = tl.load(positions + first)
        own = tl.load(table + tl.load(rows + first) * table_stride).to(tl.int64)
        x, ring = projected + first * WIDTH, rings + own * RING_STRIDE + head * (TAPS * RING)
        for block in range(tl.program_id(1) * BLOCK, tl.where(start >= 0, count, 0), tl.num_programs(1) * BLOCK):
            offset = block + tl.arange(0, BLOCK)[:, None]
            position = tl.where(offset < count, start + offset, -1)
            q, k, v = _convolve_head(
                x, ring, conv, columns, channels, keys, values, position, start, DK, DV, WIDTH, TAPS
            )
            target = convolved + ((first + offset) * HV + head) * RING
            tl.store(target + keys, q, offset < count)
            tl.store(target + DK + keys, k, offset < count)
            tl.store(target + 2 * DK + values, v, offset < count)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # 1 + small would round it away
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _gated_norm(x: tl.tensor, z: tl.tensor, scale: tl.tensor, eps: float, DV: tl.constexpr) -> tl.tensor:
    z = z.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) / DV + eps) * scale * (z * tl.sigmoid(z))


@triton.jit
def _invert(upper: tl.tensor, SIZE: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """(I + upper) ** -1 for a strictly upper triangle, from the inverses of diagonal blocks that double in size."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -upper, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, upper, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@triton.jit
def _save_inputs(
    target: tl.tensor,
    ring: tl.tensor,
    x: tl.tensor,
    columns: tl.tuple,
    end: tl.tensor,
    start: tl.tensor,
    COUNT: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Put the last COUNT inputs before `end` into the ring `target`."""
    RING: tl.constexpr = 2 * DK + DV
    for back in tl.static_range(1, COUNT + 1):
        for part in tl.static_range(3):
            dims = tl.arange(0, DK if part < 2 else DV)
            values = _input(x + columns[part], ring + part * DK, dims, end - back, start, WIDTH, RING, TAPS)
            tl.store(target + (end - back + TAPS) % TAPS * RING + part * DK + dims, values)


@triton.jit(do_not_specialize=["table_stride"])
def _gated_delta(
    projected: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rings: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_stride: int,
    listed: tl.tensor,
    convolved: tl.tensor,
    out: tl.tensor,
    MODE: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TAPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
    LEVELS: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """It takes STEP tokens at a time, which is 2 ** LEVELS."""
    WIDTH: tl.constexpr = 2 * (HK * DK + HV * DV + HV)
    RING: tl.constexpr = 2 * DK + DV
    head, program = tl.program_id(0) % HV, tl.program_id(0) // HV
    columns = _columns(head, HK, HV, DK, DV, INTERLEAVED)
    channels = _columns(head, HK, HV, DK, DV, False)
    keys, values = tl.arange(0, DK), tl.arange(0, DV)
    cells = head * (DK * DV) + keys[:, None] * DV + values[None, :]
    if MODE == CHUNKED:
        cells = head * (DK * DV) + keys[None, :] * DV + values[:, None]
    rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
    shift = tl.load(dt_bias + head).to(tl.float32)
    scale = tl.load(norm + values).to(tl.float32)
    if MODE != DECODE:
        pdl_wait(USE_PDL)
    for span in range(program, program + 1 if MODE == DECODE else tl.load(listed), tl.num_programs(0) // HV):
        if MODE == DECODE:
            first, count = program, 1
            start = tl.where(first < tl.load(listed + 1), tl.load(positions + first), -1)
        else:
            first, count = tl.load(listed + 2 + 2 * span), tl.load(listed + 3 + 2 * span)
            start = tl.load(positions + first)
        slots = table + tl.load(rows + first) * table_stride
        own = tl.load(slots).to(tl.int64)
        state = tl.load(
            matrices + own * MATRIX_STRIDE + cells, masked_if(start > 0, tl.full(cells.shape, 1, tl.int1)), 0.0
        )
        if MODE == DECODE:  # the state is on its way while the projection still runs
            pdl_wait(USE_PDL)
        if start >= 0:
            end = start + count
            x = projected + first.to(tl.int64) * WIDTH
            y = out + first.to(tl.int64) * (HV * DV) + head * DV
            ring = rings + own * RING_STRIDE + head * (TAPS * RING)
            for index in range(1 if MODE == DECODE else tl.cdiv(end, STEP) - start // STEP):
                at = (start // STEP + index) * STEP
                if MODE == CHUNKED:
                    position = at + tl.arange(0, STEP)
                    real = (position >= start) & (position < end)
                    offset = tl.where(real, position - start, 0).to(tl.int64)
                else:
                    offset = (at - start).to(tl.int64)
                beta = tl.sigmoid(tl.load(x + offset * WIDTH + columns[4]).to(tl.float32))
                g = rate * softplus(tl.load(x + offset * WIDTH + columns[5]).to(tl.float32) + shift)
                if MODE == CHUNKED:
                    source = convolved + ((first + offset[:, None]) * HV + head) * RING
                    q = tl.load(source + keys[None, :], real[:, None], 0.0)
                    k = tl.load(source + DK + keys[None, :], real[:, None], 0.0)
                    v = tl.load(source + 2 * DK + values[None, :], real[:, None], 0.0)
                    z = tl.load(x + offset[None, :] * WIDTH + columns[3] + values[:, None])
                    mixed, state = _chunk(state, q, k, v, beta, tl.where(real, g, 0.0), STEP, LEVELS)
                    result = _gated_norm(mixed * DK**-0.5, z, scale[:, None], eps, DV)
                    tl.store(y + offset[None, :] * (HV * DV) + values[:, None], result, real[None, :])
                else:
                    q, k, v = _convolve_head(
                        x, ring, conv, columns, channels, keys, values, at, start, DK, DV, WIDTH, TAPS
                    )
                    z = tl.load(x + offset * WIDTH + columns[3] + values)
                    mixed, state = _token(state, q * DK**-0.5, k, v, beta, g)
                    tl.store(y + offset * (HV * DV) + values, _gated_norm(mixed, z, scale, eps, DV))
                reached = at + STEP
                if tl.where(reached <= end, reached % PAGE, 1) == 0:
                    checkpoint = tl.load(slots + reached // PAGE).to(tl.int64)
                    if checkpoint >= 0:
                        tl.store(matrices + checkpoint * MATRIX_STRIDE + cells, state)
                        copy = rings + checkpoint * RING_STRIDE + head * (TAPS * RING)
                        _save_inputs(copy, ring, x, columns, reached, start, TAPS - 1, DK, DV, WIDTH, TAPS)
            if MODE != DECODE:  # one token overwrites nothing that it reads
                tl.debug_barrier()
            tl.store(matrices + own * MATRIX_STRIDE + cells, state)
            _save_inputs(ring, ring, x, columns, end, start, 1 if MODE == DECODE else TAPS - 1, DK, DV, WIDTH, TAPS)


@triton.jit
def _token(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, g: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Both products are with the old state, so that neither waits for the other."""
    state *= tl.exp(g)
    update = beta * (v - tl.sum(state * k[:, None], 0))
    mixed = tl.sum(state * q[:, None], 0) + tl.sum(q * k) * update
    return mixed, state + k[:, None] * update[None, :]


@triton.jit
def _chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    g: tl.tensor,
    SIZE: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As in the reference, but transposed, so that the state is the tall operand: `state` and the result are
    [value_dim, ...]. `beta` and `g` are [SIZE]. Padding has zeros for k and g, and so changes nothing."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    total = tl.cumsum(g, 0)
    last = tl.min(total)
    decay = tl.exp(tl.where(i <= j, total[None, :] - total[:, None], NEVER))  # from token i to token j
    since_start = tl.exp(total)[None, :]
    upper = tl.where(i < j, beta[None, :] * tl.dot(k, tl.trans(k)) * decay, 0.0)
    scores = tl.dot(k, tl.trans(q)) * decay
    inverse = _invert(upper, SIZE, LEVELS)
    rounded = state.to(k.dtype)
    errors = beta[None, :] * (tl.trans(v) - since_start * tl.dot(rounded, tl.trans(k)))
    mixed = since_start * tl.dot(rounded, tl.trans(q))
    updates = tl.dot(errors, inverse, input_precision="tf32")
    mixed = tl.dot(updates.to(k.dtype), scores.to(k.dtype), mixed)
    remaining = (updates * tl.exp(last - total)[None, :]).to(k.dtype)
    return mixed, tl.dot(remaining, k, state * tl.exp(last))


def _can_chunk(projected: Tensor, shape: GatedDeltaShape) -> bool:
    fits = 5 * shape.key_dim * shape.value_dim < shared_memory(projected.device)
    return projected.itemsize == 2 and fits and min(shape.key_dim, shape.value_dim) >= 16


def gated_delta(
    projected: Tensor,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    tokens: StepTokens,
    plan: Sequences,
    convolved: Tensor,
    out: Tensor,
) -> None:
    shape = weights.shape

    rows = tokens.rows, tokens.positions, plan.slots, plan.slots.stride(0), plan.listed, convolved
    constants = {
        "HK": shape.key_heads,
        "HV": shape.value_heads,
        "DK": shape.key_dim,
        "DV": shape.value_dim,
        "TAPS": shape.conv_width,
        "INTERLEAVED": shape.interleaved,
        "RING_STRIDE": state.ring.stride(0),
        "num_stages": 1,
        **launch_options(out.device, fp_fusion=not plan.batch_invariant),
    }

    def launch(mode: tl.constexpr, programs: int, step: int = 1) -> None:
        _gated_delta[(programs * shape.value_heads,)](
            projected,
            weights.conv,
            weights.a_log,
            weights.dt_bias,
            *weights.norm[:2],
            *state,
            *rows,
            out,
            MODE=mode,
            PAGE=plan.page_size,
            STEP=step,
            LEVELS=step.bit_length() - 1,
            MATRIX_STRIDE=state.matrix.stride(0),
            num_warps=_WARPS[mode.value] if shape.key_dim * shape.value_dim >= 128 * 128 else 4,
            **constants,
        )

    if plan.decoding:
        launch(DECODE, plan.decoding)
    if plan.programs:
        if not plan.batch_invariant and plan.page_size >= 16 and _can_chunk(projected, shape):
            grid = plan.programs * shape.value_heads, min(max(4, 128 // plan.programs), triton.cdiv(len(out), 16))
            _convolve_spans[grid](projected, weights.conv, state.ring, *rows, BLOCK=16, **constants)
            launch(CHUNKED, plan.programs, min(_CHUNK, plan.page_size))
        else:
            launch(RECURRENT, plan.programs)
