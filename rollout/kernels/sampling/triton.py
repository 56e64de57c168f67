"""Gumbel-max sampling in Triton. It reads the logits once for the draw and its logprob."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.common import step
from rollout.kernels.launch_triton import LOG2_E, NEVER, RUNNING, fast_log2, launch_options, pdl_wait
from rollout.kernels.sampling import reference as sampler
from rollout.kernels.sampling.threshold_triton import top_k_top_p_threshold
from rollout.kernels.tables import RowTables

__all__ = ["draw", "gumbel_log2", "score", "scratch_size", "top_k_top_p_threshold"]

STOPPED, FULL, BROKEN = map(tl.constexpr, (step.STOPPED, step.FULL, step.BROKEN))
RAW, SAMPLED = tl.constexpr(sampler.RAW), tl.constexpr(sampler.SAMPLED)
MULTIPLIER_0, MULTIPLIER_1, MULTIPLIER_2 = (tl.constexpr(m % (1 << 32)) for m in sampler.MULTIPLIERS)
LN_2 = tl.constexpr(0.6931471805599453)

_SLICE = 1024  # of the vocabulary, for one program. Fixed, so that sums do not depend on the batch
_FIELDS = 5  # what a slice reports: its largest logit, its mass, and its winner's score, id and logit


def scratch_size(vocab: int) -> int:
    return _FIELDS * triton.cdiv(vocab, _SLICE)


@triton.jit
def _mix(value: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    x = (value ^ first_key) * MULTIPLIER_0
    x = ((x ^ (x >> 16)) + second_key) * MULTIPLIER_1
    x = (x ^ (x >> 13)) * MULTIPLIER_2
    return x ^ (x >> 16)


@triton.jit
def gumbel_log2(ids: tl.tensor, low: tl.tensor, high: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The reference's noise, divided by ln 2."""
    first_key = _mix(position, low, high)
    second_key = _mix(position, high ^ 0xFFFFFFFF, low)
    bits = (_mix(ids, first_key, second_key) & 0x7FFFFFFF).to(tl.int32)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u): the series where the logarithm would lose the small values, which make the winners.
    exponential = tl.where(u < 2.0**-6, u * (1 + u * (0.5 + u * (1 / 3))), -LN_2 * fast_log2(1 - u))
    return -fast_log2(exponential)


@triton.jit
def _rates(temperature: tl.tensor, mode: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What takes a difference of logits to log2 units, for the draw and for its logprob."""
    rate = LOG2_E / tl.where(temperature == 0, 1.0, temperature)
    return rate, tl.where(mode == RAW, LOG2_E, rate)


@triton.jit(do_not_specialize=["width"])
def _draw_slices(
    logits: tl.tensor,
    rows: tl.tensor,
    thresholds: tl.tensor,
    reports: tl.tensor,
    status: tl.tensor,
    length: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    temperatures: tl.tensor,
    modes: tl.tensor,
    width: int,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    part, draw = tl.program_id(0), tl.program_id(1).to(tl.int64)
    pdl_wait(USE_PDL)
    ids = part * SLICE + tl.arange(0, SLICE)
    x = tl.load(logits + draw * VOCAB + ids, ids < VOCAB, other=NEVER)
    row = tl.load(rows + draw)
    if tl.load(status + row) == RUNNING:
        temperature = tl.load(temperatures + row)
        mode = tl.load(modes + row)
        threshold = tl.load(thresholds + draw)
        draw_rate, logprob_rate = _rates(temperature, mode)
        top = tl.max(x)
        shifted = x - tl.where(top == NEVER, 0.0, top)
        mass = tl.sum(tl.where(x < tl.where(mode == SAMPLED, threshold, NEVER), 0.0, tl.exp2(shifted * logprob_rate)))
        noise = gumbel_log2(
            ids.to(tl.uint32),
            tl.load(seed_low + row).to(tl.uint32),
            tl.load(seed_high + row).to(tl.uint32),
            (tl.load(length + row) + tl.program_id(1) % width).to(tl.uint32),
        )
        scores = tl.where(x < threshold, NEVER, shifted * draw_rate + noise * (temperature != 0).to(tl.float32))
        score = tl.max(scores)
        winner = tl.min(tl.where(scores == score, ids, VOCAB - 1))
        report = reports + draw * (5 * SLICES) + part
        tl.store(report, top)
        tl.store(report + SLICES, mass)
        tl.store(report + 2 * SLICES, score)
        tl.store(report + 3 * SLICES, winner.to(tl.float32, bitcast=True))
        tl.store(report + 4 * SLICES, tl.load(logits + draw * VOCAB + winner))


@triton.jit
def _logprob(
    logit: tl.tensor, report: tl.tensor, rate: tl.tensor, SLICES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    parts = tl.arange(0, BLOCK)
    tops = tl.load(report + parts, parts < SLICES, other=NEVER)
    masses = tl.load(report + SLICES + parts, parts < SLICES, other=0.0)
    top = tl.max(tops)
    return (logit - top) * rate * LN_2 - tl.log(tl.sum(masses * tl.exp2((tops - top) * rate)))


@triton.jit
def _winner(
    report: tl.tensor, rate: tl.tensor, SLICES: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token that a line draws, and its logit."""
    parts = tl.arange(0, BLOCK)
    inside = parts < SLICES
    tops = tl.load(report + parts, inside, other=NEVER)
    scores = tl.load(report + 2 * SLICES + parts, inside, other=NEVER) + (tops - tl.max(tops)) * rate
    winners = tl.load(report + 3 * SLICES + parts, inside, other=0.0).to(tl.int32, bitcast=True)
    logits = tl.load(report + 4 * SLICES + parts, inside, other=0.0)
    best = parts == tl.min(tl.where(scores == tl.max(scores), parts, BLOCK))
    return tl.sum(tl.where(best, winners, 0)), tl.sum(tl.where(best, logits, 0.0))


@triton.jit(do_not_specialize=["width"])
def _advance(
    reports: tl.tensor,
    rows: tl.tensor,
    status: tl.tensor,
    length: tl.tensor,
    max_length: tl.tensor,
    temperatures: tl.tensor,
    modes: tl.tensor,
    stop_ids: tl.tensor,
    hints: tl.tensor,
    tokens: tl.tensor,
    recent_tokens: tl.tensor,
    recent_logprobs: tl.tensor,
    table_rows: int,
    context: int,
    width: int,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
    STOPS: tl.constexpr,
    RECENT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    draw = tl.program_id(0) * width
    pdl_wait(USE_PDL)
    row = tl.load(rows + draw)
    if tl.load(status + row) == RUNNING:
        temperature = tl.load(temperatures + row)
        mode = tl.load(modes + row)
        position = tl.load(length + row)
        draw_rate, logprob_rate = _rates(temperature, mode)
        stops = tl.load(stop_ids + tl.arange(0, STOPS) * table_rows + row)
        most = tl.load(max_length + row)
        line = tokens + row.to(tl.int64) * context
        end = draw + width
        state = 0
        hint = -1
        while draw < end:
            report, draft_token = reports + draw * (5 * SLICES), tl.load(line + position)
            token, logit = _winner(report, draw_rate, SLICES, BLOCK)
            logprob = _logprob(logit, report, logprob_rate, SLICES, BLOCK)
            valid = tl.abs(logprob) < float("inf")
            logprob = tl.where((temperature == 0) & (mode == SAMPLED), 0.0, logprob)

            state = tl.where(position + 1 >= most, FULL, RUNNING)
            state = tl.where(valid, tl.where(tl.sum((stops == token).to(tl.int32)) > 0, STOPPED, state), BROKEN)
            if (draw + 1 < end) & (state == RUNNING) & (draft_token >= 0) & (token != draft_token):
                hint = _winner(report + 5 * SLICES, draw_rate, SLICES, BLOCK)[0]
            draw = tl.where((state == RUNNING) & (token == draft_token), draw + 1, end)
            tl.debug_barrier()  # every thread has read the draft token
            tl.store(line + position, token)
            tl.store(recent_tokens + position % RECENT * table_rows + row, token)
            tl.store(recent_logprobs + position % RECENT * table_rows + row, logprob)
            position += valid.to(tl.int32)
        tl.store(length + row, position)
        tl.store(status + row, state)
        tl.store(hints + row, hint)


@triton.jit
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    reports: tl.tensor,
    temperatures: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    logit = tl.load(logits + line * VOCAB + tl.load(tokens + line))
    rate = _rates(tl.load(temperatures), 0)[1]
    tl.store(out + line, _logprob(logit, reports + line * (5 * SLICES), rate, SLICES, BLOCK))


def _report(
    logits: Tensor, rows: Tensor, thresholds: Tensor, scratch: Tensor, *columns: Tensor, width: int
) -> dict[str, Any]:
    """Returns the options of a kernel that reads the reports."""
    count, vocab = logits.shape
    slices = triton.cdiv(vocab, _SLICE)
    _draw_slices[(slices, count)](
        logits,
        rows,
        thresholds,
        scratch,
        *columns,
        width,
        VOCAB=vocab,
        SLICE=_SLICE,
        SLICES=slices,
        num_warps=1,
        **launch_options(logits.device),
    )
    # One warp: with more, one could read the row's status after another has changed it.
    return {"SLICES": slices, "BLOCK": triton.next_power_of_2(slices), "num_warps": 1}


def draw(logits: Tensor, rows: Tensor, tables: RowTables, thresholds: Tensor, scratch: Tensor, width: int = 1) -> None:
    columns = tables.status, tables.length, tables.seed_low, tables.seed_high, tables.temperature, tables.mode
    options = _report(logits, rows, thresholds, scratch, *columns, width=width)
    _advance[(len(logits) // width,)](
        scratch,
        rows,
        tables.status,
        tables.length,
        tables.max_length,
        tables.temperature,
        tables.mode,
        tables.stop_ids,
        tables.hint,
        tables.tokens,
        tables.recent_tokens,
        tables.recent_logprobs,
        tables.rows,
        tables.tokens.stride(0),
        width,
        STOPS=len(tables.stop_ids),
        RECENT=len(tables.recent_tokens),
        **options,
        **launch_options(logits.device, fp_fusion=False),
    )


def score(logits: Tensor, tokens: Tensor, temperature: float, scratch: Tensor) -> Tensor:
    """The sums are the draw's own, for one row that is running and whose other settings are zero."""
    zeros = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
    temperatures = logits.new_full((1,), temperature)
    out = logits.new_zeros(len(logits))
    options = _report(
        logits, zeros, out, scratch, zeros + step.RUNNING, zeros, zeros, zeros, temperatures, zeros, width=1
    )
    _score[(len(logits),)](
        logits, tokens.long(), scratch, temperatures, out, VOCAB=logits.shape[1], **options, enable_fp_fusion=False
    )
    return out
