"""The same in Triton, each in one pass over the logits."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.logprobs.reference import Tempering

_BLOCK = 4096


@triton.jit
def _scores(logits: tl.tensor, outer: float, inner: float, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:  # tanh(x) is 2 sigmoid(2x) - 1
        return outer * (2 * tl.sigmoid(2 * inner * logits) - 1)
    else:
        return outer * logits


@triton.jit
def _softmax_statistics(
    logits: tl.tensor,
    lses: tl.tensor,
    entropies: tl.tensor,
    vocab: int,
    outer: float,
    inner: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`total` is the sum of exp(score - top), and `weighted` that of the same times score - top."""
    line = tl.program_id(0).to(tl.int64)
    top = _scores(tl.load(logits + line * vocab), outer, inner, CAPPED)
    total, weighted = tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, vocab, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _scores(tl.load(logits + line * vocab + columns, columns < vocab, 0.0), outer, inner, CAPPED)
        new_top = tl.maximum(top, tl.max(tl.where(columns < vocab, scores, top)))
        shifted, alpha = tl.where(columns < vocab, scores - new_top, 0.0), tl.exp(top - new_top)
        mass = tl.where(columns < vocab, tl.exp(shifted), 0.0)
        weighted = alpha * (weighted + (top - new_top) * total) + tl.sum(mass * shifted)
        total, top = alpha * total + tl.sum(mass), new_top
    tl.store(lses + line, top + tl.log(total))
    tl.store(entropies + line, tl.log(total) - weighted / total)


def statistics(logits: Tensor, tempering: Tempering) -> tuple[Tensor, Tensor]:
    count, vocab = logits.shape
    lse, entropy = logits.new_empty(count), logits.new_empty(count)
    _softmax_statistics[(count,)](
        logits,
        lse,
        entropy,
        vocab,
        *tempering,
        CAPPED=tempering.inner != 0,
        BLOCK=_BLOCK,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return lse, entropy


@triton.jit
def _softmax_gradient(
    logits: tl.tensor,
    lses: tl.tensor,
    entropies: tl.tensor,
    d_lses: tl.tensor,
    d_entropies: tl.tensor,
    width: int,
    outer: float,
    inner: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + line * width + columns
    scores = _scores(tl.load(cells, columns < width, 0.0), outer, inner, CAPPED)
    logprobs = tl.where(columns < width, scores - tl.load(lses + line), 0.0)
    factors = tl.load(d_lses + line) - tl.load(d_entropies + line) * (logprobs + tl.load(entropies + line))
    factors *= inner * (outer - scores * scores / outer) if CAPPED else outer
    tl.store(cells, tl.exp(logprobs) * factors, columns < width)


def gradient(
    logits: Tensor, tempering: Tempering, lse: Tensor, entropy: Tensor, d_lse: Tensor, d_entropy: Tensor
) -> None:
    count, width = logits.shape
    by_line = (each.contiguous() for each in (lse, entropy, d_lse, d_entropy))
    _softmax_gradient[(count, triton.cdiv(width, _BLOCK))](
        logits,
        *by_line,
        width,
        *tempering,
        CAPPED=tempering.inner != 0,
        BLOCK=_BLOCK,
        num_warps=8,
        enable_fp_fusion=True,
    )
