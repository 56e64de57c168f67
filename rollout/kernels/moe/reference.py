"""A mixture of experts: each token goes through a few of many gated MLPs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class MoEWeights(NamedTuple):
    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    renormalize: bool  # a token's top-k weights add up to one


class Routing(NamedTuple):
    """For T tokens with K experts each. A choice is numbered token * K + k."""

    logits: Tensor  # fp32 [T, experts]
    topk_ids: Tensor  # int32 [T, K], likeliest first; -1 for padding and for rows that have finished
    topk_weights: Tensor  # fp32 [T, K]
    # For the grouped GEMMs.
    counts: Tensor  # int32 [experts]
    sorted_ids: Tensor  # int32 [experts, at least T]: the first `counts` of each expert's
    gated: Tensor  # [T, K, inner]
    outputs: Tensor  # [T, K, hidden]


def topk_softmax(routing: Routing, positions: Tensor, renormalize: bool) -> None:
    """From the logits to `topk_ids` and `topk_weights`."""
    topk_weights, topk_ids = routing.logits.softmax(1).topk(routing.topk_ids.shape[1])
    routing.topk_weights.copy_(topk_weights / topk_weights.sum(1, keepdim=True) if renormalize else topk_weights)
    routing.topk_ids.copy_(torch.where(positions[:, None] >= 0, topk_ids, -1))


def fused_moe(x: Tensor, experts: MoEWeights, routing: Routing, residual: Tensor) -> None:
    """residual += the top-k experts of x, each times its weight"""
    total = residual.float()
    for expert in routing.topk_ids.unique().tolist():
        if expert >= 0:
            tokens, k = torch.where(routing.topk_ids == expert)
            gate, up = (x[tokens] @ experts.gate_up[expert].T).float().chunk(2, 1)
            output = (functional.silu(gate) * up).to(x.dtype) @ experts.down[expert].T
            total.index_add_(0, tokens, output * routing.topk_weights[tokens, k, None])
    residual.copy_(total)
