"""A mixture of experts: each token goes through a few of many gated MLPs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Experts(NamedTuple):
    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    renormalize: bool  # the shares of a token's experts add up to one


class Routing(NamedTuple):
    """For T tokens with K experts each. A choice is numbered token * K + k."""

    logits: Tensor  # fp32 [T, experts]
    chosen: Tensor  # int32 [T, K], likeliest first; -1 for padding and for rows that have finished
    shares: Tensor  # fp32 [T, K]
    # For the grouped products.
    counts: Tensor  # int32 [experts]
    choices: Tensor  # int32 [experts, at least T]: the first `counts` of each expert's
    gated: Tensor  # [T, K, inner]
    outputs: Tensor  # [T, K, hidden]


def route(routing: Routing, positions: Tensor, renormalize: bool) -> None:
    """From the logits to `chosen` and `shares`."""
    shares, chosen = routing.logits.softmax(1).topk(routing.chosen.shape[1])
    routing.shares.copy_(shares / shares.sum(1, keepdim=True) if renormalize else shares)
    routing.chosen.copy_(torch.where(positions[:, None] >= 0, chosen, -1))


def mix(x: Tensor, experts: Experts, routing: Routing, residual: Tensor) -> None:
    """residual += the chosen experts of x, each by its share"""
    total = residual.float()
    for expert in routing.chosen.unique().tolist():
        if expert >= 0:
            tokens, k = torch.where(routing.chosen == expert)
            gate, up = (x[tokens] @ experts.gate_up[expert].T).float().chunk(2, 1)
            output = (functional.silu(gate) * up).to(x.dtype) @ experts.down[expert].T
            total.index_add_(0, tokens, output * routing.shares[tokens, k, None])
    residual.copy_(total)
