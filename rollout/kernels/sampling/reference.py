"""From fp32 logits to each row's next token.

A draw is the argmax of logit / temperature plus Gumbel noise. The noise is a hash of (the sample's seed, the position,
the token id), so a sample does not depend on its batch mates, on preemption or on the device.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rollout.common.sampling_params import LOGPROB_MODES
from rollout.common.step import BROKEN, FULL, RECENT, RUNNING, STOPPED
from rollout.kernels.tables import RowTables

RAW, SAMPLED = LOGPROB_MODES.index("raw"), LOGPROB_MODES.index("sampled")

# Odd multipliers with good avalanche (the golden ratio and MurmurHash3's finaliser), as signed 32-bit integers.
MULTIPLIERS = tuple(m - (1 << 32) for m in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35))
_BLOCK_ELEMENTS = 1 << 18  # logits handled at once, so that the many passes stay in cache


def scratch_size(vocab: int) -> int:
    """fp32 elements that `draw` needs for each row of logits."""
    return 1


def _mix(value: Tensor, first_key: Tensor, second_key: Tensor) -> Tensor:
    """A keyed permutation of the 32-bit integers. The masks make torch's signed shifts logical."""
    x = (value ^ first_key) * MULTIPLIERS[0]
    x ^= (x >> 16) & 0xFFFF
    x += second_key
    x *= MULTIPLIERS[1]
    x ^= (x >> 13) & 0x7FFFF
    x *= MULTIPLIERS[2]
    x ^= (x >> 16) & 0xFFFF
    return x


def gumbel(seed_low: Tensor, seed_high: Tensor, positions: Tensor, ids: Tensor) -> Tensor:
    """[S, V] noise, from int32 arguments: `ids` is [V], and the others are [S]."""
    first_key = _mix(positions, seed_low, seed_high)
    second_key = _mix(positions, ~seed_high, seed_low)
    bits = _mix(ids, first_key[:, None], second_key[:, None]) & 0x7FFFFFFF
    # The winners come from the smallest values, which is where fp32 is finest.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def top_k_top_p_threshold(logits: Tensor, rows: Tensor, tables: RowTables, thresholds: Tensor) -> None:
    """thresholds[s] is the least logit that survives top-k, then top-p, then min-p. Ties survive together."""
    rows = rows.long()
    temperature, top_k, top_p, min_p = (x[rows] for x in (tables.temperature, tables.top_k, tables.top_p, tables.min_p))
    truncated = (tables.status[rows] == RUNNING) & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    thresholds.fill_(-math.inf)
    for s in truncated.nonzero()[:, 0].tolist():
        ranked = logits[s].topk(int(top_k[s])).values if top_k[s] > 0 else logits[s]
        threshold = ranked[-1] if top_k[s] > 0 else thresholds[s]
        if top_p[s] < 1:
            ranked = logits[s][~(logits[s] < threshold)].sort(descending=True).values
            mass = (ranked.double() / temperature[s]).softmax(0).cumsum(0)
            threshold = ranked[(mass[:-1] < top_p[s]).sum()]
        thresholds[s] = torch.maximum(threshold, ranked.max() + temperature[s] * min_p[s].log())


def draw(logits: Tensor, rows: Tensor, tables: RowTables, thresholds: Tensor, scratch: Tensor, width: int = 1) -> None:
    """Draw a token for each running row, and advance the row by it.

    A row has `width` lines of logits. It goes on to the next for as long as it draws what had been drafted. The draw
    from the line behind a wrong draft token becomes its hint.
    """
    lines = torch.arange(0, len(rows), width, device=rows.device)
    for lane in range(width):
        lines, right = lines[tables.status[rows[lines]] == RUNNING], [lines[:0]]
        for block in lines.split(max(1, _BLOCK_ELEMENTS // logits.shape[1])) if len(lines) else ():
            own = rows[block].long()
            draft_tokens = tables.tokens[own, tables.length[own]]
            tokens, logprobs = _draw(logits[block], own, tables, thresholds[block, None])
            _advance(own, tokens, logprobs, tables)
            right.append(block[tokens == draft_tokens])
            wrong = (draft_tokens >= 0) & (tokens != draft_tokens) & (tables.status[own] == RUNNING)
            if lane + 1 < width and len(behind := block[wrong] + 1):
                tables.hint[own[wrong]] = _draw(logits[behind], own[wrong], tables, thresholds[behind, None])[0]
        lines = torch.cat(right) + 1


def score(logits: Tensor, tokens: Tensor, temperature: float, scratch: Tensor) -> Tensor:
    """[S] the logprob of a token for each line, with the bits that `draw` would give it."""
    tempered = (logits - logits.amax(1, keepdim=True)) / logits.new_full((len(logits), 1), temperature)
    return tempered.log_softmax(1).gather(1, tokens.long()[:, None])[:, 0]


def _draw(logits: Tensor, rows: Tensor, tables: RowTables, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    temperature, mode = tables.temperature[rows, None], tables.mode[rows, None]
    greedy = temperature == 0
    shifted = logits - logits.amax(1, keepdim=True)
    tempered = shifted / torch.where(greedy, 1.0, temperature)
    kept = tempered.masked_fill(logits < thresholds, -math.inf) if (thresholds > -math.inf).any() else tempered
    scores = kept
    if not greedy.all():
        ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        noise = gumbel(tables.seed_low[rows], tables.seed_high[rows], tables.length[rows], ids)
        scores = torch.addcmul(kept, noise, (~greedy).float())
    tokens = scores.max(1, keepdim=True).indices
    if mode.any():
        tempered = torch.where(mode == RAW, shifted, torch.where(mode == SAMPLED, kept, tempered))
    logprobs = tempered.log_softmax(1).gather(1, tokens)
    # Times zero rather than zero, so that a NaN stays one.
    return tokens[:, 0].int(), torch.where(greedy & (mode == SAMPLED), logprobs * 0, logprobs)[:, 0]


def _advance(rows: Tensor, tokens: Tensor, logprobs: Tensor, tables: RowTables) -> None:
    positions, valid = tables.length[rows], logprobs.isfinite()
    tables.tokens[rows, positions] = tokens
    tables.recent_tokens[positions % RECENT, rows] = tokens
    tables.recent_logprobs[positions % RECENT, rows] = logprobs
    tables.length[rows], tables.hint[rows] = positions + valid, -1
    status = torch.where(positions + 1 >= tables.max_length[rows], FULL, RUNNING)
    status = torch.where((tables.stop_ids[:, rows] == tokens).any(0), STOPPED, status)
    tables.status[rows] = torch.where(valid, status, BROKEN).int()
