from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.details import reference
from rollout.kernels.details.reference import Distributions
from rollout.kernels.launch_triton import NEVER

CHUNK, LANES = tl.constexpr(reference.CHUNK), tl.constexpr(4096)


@triton.jit(do_not_specialize_on_alignment=["lines", "tokens"])
def _summarize(
    logits: tl.tensor,
    lines: tl.tensor,
    temperatures: tl.tensor,
    floors: tl.tensor,
    only: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """An online softmax. Each lane sums its weights, and its weights times their logs."""
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    index, count = tl.program_id(0), tl.num_programs(0)
    line = logits + tl.load(lines + index) * VOCAB
    rate, floor, single = 1 / tl.load(temperatures + index), tl.load(floors + index), tl.load(only + index)
    lowest, highest = tl.maximum(single, 0).to(tl.int32), tl.where(single < 0, VOCAB, single).to(tl.int32)
    own, likelier = tl.load(line + tl.load(tokens + index)), tl.zeros([LANES], tl.float32)
    top = tl.full([], -3e38, tl.float32)
    mass, moment = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=4):
        ids = start + tl.arange(0, LANES)
        x = tl.load(line + ids, ids < VOCAB, other=NEVER)
        x = tl.where((x < floor) | (ids < lowest) | (ids > highest), NEVER, x)
        likelier += (x > own).to(tl.float32)
        largest = tl.max(tl.reshape(x, [LANES // CHUNK, CHUNK]), 1)
        if maxima is not None:
            chunks = start // CHUNK + tl.arange(0, LANES // CHUNK)
            tl.store(maxima + index.to(tl.int64) * CHUNKS + chunks, largest, chunks < CHUNKS)
        new_top = tl.maximum(top, tl.max(largest))
        shift, tempered = tl.maximum((top - new_top) * rate, -1e4), (x - new_top) * rate
        tempered = tl.where(tempered < -1e4, -1e4, tempered)  # which, unlike a maximum, keeps NaN
        weights = tl.exp(tempered)
        moment = (moment + shift * mass) * tl.exp(shift) + weights * tempered
        mass, top = mass * tl.exp(shift) + weights, new_top
    total = tl.sum(mass)
    tl.store(out + index, top)
    tl.store(out + count + index, tl.log(total))
    tl.store(out + 2 * count + index, tl.log(total) - tl.sum(moment) / total)
    tl.store(out + 3 * count + index, 1 + tl.sum(likelier))


def summarize(logits: Tensor, of: Distributions, out: Tensor, maxima: Tensor | None) -> None:
    _summarize[(len(of.lines),)](logits, *of, out, maxima, VOCAB=logits.shape[1], num_warps=8, enable_fp_fusion=True)
