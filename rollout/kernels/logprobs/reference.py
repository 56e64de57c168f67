"""The softmax's statistics, and their gradient. Scores are logits after the model's scale or cap, and a temperature."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Tempering(NamedTuple):
    """scores = outer * tanh(inner * logits) if capped, or else outer * logits"""

    outer: float
    inner: float = 0.0  # 0 without a cap

    def scores(self, logits: Tensor) -> Tensor:
        return self.outer * ((self.inner * logits).tanh() if self.inner else logits)

    def slope(self, scores: Tensor) -> Tensor | float:
        return self.inner * (self.outer - scores.square() / self.outer) if self.inner else self.outer


def statistics(logits: Tensor, tempering: Tempering) -> tuple[Tensor, Tensor]:
    """From fp32 [R, vocab]: each line's log-sum-exp and entropy."""
    scores = tempering.scores(logits)
    lse = scores.logsumexp(1)
    return lse, torch.special.entr((scores - lse[:, None]).exp()).sum(1)


def gradient(
    logits: Tensor, tempering: Tempering, lse: Tensor, entropy: Tensor, d_lse: Tensor, d_entropy: Tensor
) -> None:
    """In place, from some columns of the logits to their gradient. The other tensors are [R]."""
    scores = tempering.scores(logits)
    logprobs = scores - lse[:, None]
    factors = d_lse[:, None] - d_entropy[:, None] * (logprobs + entropy[:, None])
    logits.copy_(logprobs.exp() * factors * tempering.slope(scores))
