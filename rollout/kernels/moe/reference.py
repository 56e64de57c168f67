"""A mixture of experts: each token goes through a few of many MLPs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.activations import activation_of
from rollout.kernels.formats import QuantFormat
from rollout.kernels.lora.reference import LoRAArgs, add_for_expert
from rollout.kernels.operands import Activation
from rollout.kernels.quantized.reference import dequantize


class Router(NamedTuple):
    """How logits become a token's experts and their weights."""

    renormalize: bool  # a token's top-k weights add up to one, before `scale`
    sigmoid: bool = False  # in place of a softmax
    groups: tuple[int, int] = (1, 1)  # of experts; and those that a token may use, which have the best two scores
    scale: float = 1.0  # on the weights
    logit_scale: float = 1.0
    # Each is [experts].
    bias: Tensor | None = None  # on the logits
    correction: Tensor | None = None  # on sigmoid scores, for the choice but not for the weights
    expert_scales: Tensor | None = None  # on the weights


class Clamp(NamedTuple):
    """A SwiGLU that is gate * sigmoid(alpha * gate) * (up + 1), with both clamped."""

    alpha: float
    limit: float


class Experts(NamedTuple):
    gate_up: Tensor  # [experts, 2 * inner, hidden], gates and then ups; under "relu2" there are no gates
    down: Tensor  # [experts, hidden, inner]
    activation: Activation = "silu"
    clamp: Clamp | None = None
    transposed: bool = False  # both are [experts, in, out], and each gate is beside its up
    gate_up_bias: Tensor | None = None  # [experts, out], as is the next
    down_bias: Tensor | None = None
    lora_args: tuple[LoRAArgs, LoRAArgs] | None = None  # of gate_up and of down
    format: QuantFormat | None = None  # of both
    scales: tuple[Tensor, Tensor] | None = None

    @property
    def inputs_first(self) -> bool:
        """Codes always have a row for each output."""
        return self.transposed and self.format is None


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


def select_experts(routing: Routing, positions: Tensor, router: Router) -> None:
    """From the logits to `topk_ids` and `topk_weights`."""
    logits = routing.logits * router.logit_scale
    if router.bias is not None:
        logits += router.bias
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    choice = scores if router.correction is None else scores + router.correction
    groups, allowed = router.groups
    if allowed < groups:
        grouped = choice.unflatten(1, (groups, -1))
        worst = grouped.topk(2).values.sum(2).topk(groups - allowed, largest=False).indices
        choice = grouped.scatter(1, worst[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    topk_ids = choice.topk(routing.topk_ids.shape[1]).indices
    weights = scores.gather(1, topk_ids)
    if router.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if router.expert_scales is not None:
        weights *= router.expert_scales[topk_ids]
    routing.topk_weights.copy_(weights * router.scale)
    routing.topk_ids.copy_(torch.where(positions[:, None] >= 0, topk_ids, -1))


def fused_moe(x: Tensor, experts: Experts, routing: Routing, residual: Tensor) -> None:
    """residual += the top-k experts of x, each times its weight"""

    def linear(x: Tensor, second: bool, expert: int, tokens: Tensor) -> Tensor:
        weights, biases = (experts.down, experts.down_bias) if second else (experts.gate_up, experts.gate_up_bias)
        matrix = weights[expert]
        if experts.format is not None and experts.scales is not None:
            matrix = dequantize(matrix, experts.scales[second][expert], experts.format).to(x.dtype)
        product = (x @ (matrix if experts.inputs_first else matrix.T)).float()
        if experts.lora_args is not None:
            add_for_expert(x, experts.lora_args[second], expert, tokens, product)
        return product if biases is None else product + biases[expert]

    total = residual.float()
    for expert in routing.topk_ids.unique().tolist():
        if expert >= 0:
            tokens, k = torch.where(routing.topk_ids == expert)
            inner = _activate(linear(x[tokens], False, expert, tokens), experts)
            output = linear(inner.to(x.dtype), True, expert, tokens)
            total.index_add_(0, tokens, output * routing.topk_weights[tokens, k, None])
    residual.copy_(total)


def _activate(values: Tensor, experts: Experts) -> Tensor:
    if experts.activation == "relu2":
        return activation_of(values, experts.activation)
    gate, up = values.unflatten(1, (-1, 2)).unbind(2) if experts.transposed else values.chunk(2, 1)
    if experts.clamp is None:
        return activation_of(gate, experts.activation) * up
    alpha, limit = experts.clamp
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
