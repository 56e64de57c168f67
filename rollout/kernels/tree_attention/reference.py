"""One branch of the tree against the keys of its path, in torch's fused attention. Autograd has the gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant

from rollout.kernels.attention.reference import ScoreMod


class _Causal(CausalBias):
    """torch's own allocates 8 bytes for each query and key, and cannot be made under selective checkpointing."""

    def __new__(cls, *_: Any) -> _Causal:
        return Tensor._make_subclass(cls, torch.empty(0))


def attend_branch(q: Tensor, k: Tensor, v: Tensor, window: int | None, score_mod: ScoreMod) -> Tensor:
    """[1, heads, tokens, dim] each. The queries are those of the last keys."""
    count, scale, cap, sinks = q.shape[2], score_mod.scale or q.shape[3] ** -0.5, score_mod.cap, score_mod.sinks
    if window is not None:
        k, v = (each[:, :, -(count + window - 1) :] for each in (k, v))
    length, plain = k.shape[2], not cap and sinks is None
    causal = plain and (window is None or length <= window)
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    if causal:
        bias = _Causal(CausalVariant.LOWER_RIGHT, count, length)
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count)
    if window is not None:
        visible = visible.triu(length - count - window + 1)
    if plain:
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    scores = (q @ k.mT).float() * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(-1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v
