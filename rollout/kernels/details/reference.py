from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 128  # token ids that have one maximum
BLOCK_ELEMENTS = 1 << 18  # logits handled at once, so that the many passes stay in cache


class Distributions(NamedTuple):
    """Each field is [N]."""

    lines: Tensor  # int64, of the logits
    temperatures: Tensor
    floors: Tensor  # a token with a lower logit is impossible
    only: Tensor  # int64: the one token that is possible, or -1
    tokens: Tensor  # int64: the one that was drawn or given

    def possible(self, logits: Tensor, ids: Tensor) -> Tensor:
        """`logits` [N, any] of these `ids`, with minus infinity for those that are not."""
        floors, only = self.floors[:, None], self.only[:, None]
        return logits.masked_fill((logits < floors) | ((only >= 0) & (ids != only)), -math.inf)


def summarize(logits: Tensor, of: Distributions, out: Tensor, maxima: Tensor | None) -> None:
    """`out` [4, N] gets the largest logit, the log of the mass over that logit's, the entropy, and the token's rank.

    `maxima` [N, chunks] gets the largest logit of each chunk of the vocabulary.
    """
    vocab = logits.shape[1]
    ids, step = torch.arange(vocab, device=logits.device), max(1, BLOCK_ELEMENTS // vocab)
    for start in range(0, len(of.lines), step):
        span = slice(start, start + step)
        own = Distributions(*(field[span] for field in of))
        x = logits[own.lines]
        if (own.floors > -math.inf).any() or (own.only >= 0).any():
            x = own.possible(x, ids)
        if maxima is not None:
            maxima[span] = functional.pad(x, (0, -vocab % CHUNK), value=-math.inf).unflatten(1, (-1, CHUNK)).amax(2)
        top = x.amax(1)
        out[3, span] = 1 + (x > logits[own.lines, own.tokens][:, None]).sum(1)
        tempered = x.sub_(top[:, None]).div_(own.temperatures[:, None]).clamp_(min=-1e4)
        weights = tempered.exp()
        mass = weights.sum(1)
        out[:3, span] = torch.stack([top, mass.log(), mass.log() - weights.mul_(tempered).sum(1) / mass])
