"""Top-k, top-p and min-p as one threshold on a row's logits, found without sorting them.

Both top-k and top-p ask for the greatest logit at which the weights from the top down reach a goal: a token weighs 1
for the first, and its probability for the second. Passes over the row narrow a bracket around it until the bracket's
logits fit in registers, where the search ends exactly.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import LOG2_E, NEVER, RUNNING, launch_options, pdl_wait
from rollout.kernels.tables import RowTables

INFINITY = tl.constexpr(float("inf"))
LANES = tl.constexpr(4096)  # logits that are read at a time
CROWD = tl.constexpr(1024.0)  # a bracket with no more than this seldom puts five in one lane


@triton.jit
def _load(line: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, LANES)
    return tl.load(line + ids, ids < VOCAB, other=NEVER)


@triton.jit
def _weigh(x: tl.tensor, floor: tl.tensor, top: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """An unnormalised probability, or 1 if the rate is 0; nothing for a logit under the floor."""
    return tl.where(x >= floor, tl.exp2((x - top) * rate), 0.0)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """Strictly above `low`, so that a bracket shrinks even when its ends are neighbours."""
    pivot = low * (1 - fraction) + high * fraction
    return tl.where((pivot > low) & (pivot <= high), pivot, high)


@triton.jit
def _bisect(values: tl.tensor, weights: tl.tensor, low: tl.tensor, high: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The search itself, on values in registers. `low` if their weights never reach the goal."""
    while low < high:
        pivot = _pivot(low, high, 0.5)
        if tl.sum(tl.where(values >= pivot, weights, 0.0)) >= goal:
            low = tl.min(tl.where(values >= pivot, values, high))
        else:
            high = tl.max(tl.where(values < pivot, values, low))
    return low


@triton.jit
def _narrow(
    line: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    rate: tl.tensor,
    goal: tl.tensor,
    share: tl.tensor,
    from_low: tl.tensor,
    beyond: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One pass: an eighth of the bracket, and the weights from its low end up and beyond its high end."""
    pivots, sums = (), ()
    for index in tl.static_range(1, 8):
        pivots += (_pivot(low, high, index / 8),)  # type: ignore[assignment]
        sums += (tl.zeros([LANES], tl.float32),)  # type: ignore[assignment]
    total = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=4):
        x = _load(line, start, VOCAB)
        weight = _weigh(x, floor, top, rate)
        total += weight
        added = ()
        for index in tl.static_range(7):
            added += (tl.where(x >= pivots[index], sums[index] + weight, sums[index]),)  # type: ignore[assignment]
        sums = added
    whole, limit = tl.sum(total), tl.full([], INFINITY, tl.float32)
    goal, from_low = goal + share * whole, tl.minimum(from_low, whole)
    for index in tl.static_range(7):
        reached = tl.sum(sums[index])
        enough = reached >= goal
        low = tl.where(enough, tl.maximum(low, pivots[index]), low)
        from_low = tl.where(enough, reached, from_low)
        limit = tl.where(enough, limit, tl.minimum(limit, pivots[index]))
        beyond = tl.where(enough, beyond, tl.maximum(beyond, reached))
    # The float just under the limit. Subnormals may count as zero, so they are stepped over.
    bits = limit.to(tl.int32, bitcast=True)
    under = tl.where(limit > 0, bits - 1, bits + 1).to(tl.float32, bitcast=True)
    high = tl.minimum(high, tl.where(tl.abs(limit) < 2.0**-125, -(2.0**-125), under))
    return low, high, from_low, beyond


@triton.jit
def _finish(
    line: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    rate: tl.tensor,
    goal: tl.tensor,
    share: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One pass that keeps the bracket's logits, four to a lane. Closes the bracket unless a lane had more."""
    a = tl.full([LANES], NEVER, tl.float32)
    b, c, d, lost = a, a, a, a
    total, beyond = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=4):
        x = _load(line, start, VOCAB)
        weight = _weigh(x, floor, top, rate)
        total += weight
        beyond += tl.where(x > high, weight, 0.0)
        new = (x >= low) & (x <= high)
        lost = tl.where(new, d, lost)
        d = tl.where(new, c, d)
        c = tl.where(new, b, c)
        b = tl.where(new, a, b)
        a = tl.where(new, x, a)
    if tl.max(lost) == NEVER:
        values = tl.reshape(tl.join(tl.join(a, b), tl.join(c, d)), [4 * LANES])
        goal += share * tl.sum(total) - tl.sum(beyond)
        low = _bisect(values, _weigh(values, floor, top, rate), low, high, goal)
        high = low
    return low, high


@triton.jit
def _top_k_top_p_threshold(
    logits: tl.tensor,
    rows: tl.tensor,
    thresholds: tl.tensor,
    status: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    VOCAB: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    pdl_wait(USE_PDL)
    row = tl.load(rows + draw)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row).to(tl.float32)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    threshold = tl.full([], NEVER, tl.float32)
    if (tl.load(status + row) == RUNNING) & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        line = logits + draw * VOCAB
        least = tl.full([LANES], INFINITY, tl.float32)
        most = tl.full([LANES], NEVER, tl.float32)
        for start in tl.range(0, VOCAB, LANES, num_stages=4):
            x = _load(line, start, VOCAB)
            least = tl.minimum(least, tl.where(x > NEVER, x, INFINITY))
            most = tl.where(x > most, x, most)
        top = tl.max(most)
        if tl.abs(top) < INFINITY:  # otherwise the draw reports the row as broken
            threshold = tl.min(least)
            if top_k > 0:  # the k-th of the lanes' greatest logits is at most the k-th of all, and close to it
                threshold = _bisect(most, tl.full([LANES], 1.0, tl.float32), threshold, top, top_k)
            for by_mass in range(2):
                if tl.where(by_mass == 1, top_p < 1, top_k > 0):
                    rate = by_mass * LOG2_E / temperature
                    goal = (1 - by_mass) * top_k
                    share = by_mass * top_p
                    # Under this, a whole vocabulary would weigh less than what top-p may drop.
                    low = tl.where(
                        by_mass == 1, tl.maximum(threshold, top + temperature * tl.log((1 - top_p) / VOCAB)), threshold
                    )
                    high, crowd = top, tl.where(top_k > 0, top_k, VOCAB)
                    from_low, beyond = tl.full([], INFINITY, tl.float32), tl.zeros([], tl.float32)
                    while low < high:
                        if crowd <= CROWD:
                            low, high = _finish(line, low, high, threshold, top, rate, goal, share, VOCAB)
                            crowd = tl.full([], INFINITY, tl.float32)
                        else:
                            low, high, from_low, beyond = _narrow(
                                line, low, high, threshold, top, rate, goal, share, from_low, beyond, VOCAB
                            )
                            crowd = (from_low - beyond) * tl.exp2((top - low) * rate)  # at most
                    threshold = low
            threshold = tl.maximum(threshold, top + temperature * tl.log(min_p))
    tl.store(thresholds + draw, threshold)


def top_k_top_p_threshold(logits: Tensor, rows: Tensor, tables: RowTables, thresholds: Tensor) -> None:
    count, vocab = logits.shape
    _top_k_top_p_threshold[(count,)](
        logits,
        rows,
        thresholds,
        tables.status,
        tables.temperature,
        tables.top_k,
        tables.top_p,
        tables.min_p,
        VOCAB=vocab,
        num_warps=16,
        **launch_options(logits.device),
    )
