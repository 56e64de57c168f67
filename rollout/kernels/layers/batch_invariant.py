"""Batch-invariant `layers` and `moe` on the CPU, one token at a time.

BLAS picks the order of its sums by the number of rows, and vectorised functions round the ends of arrays differently.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.kernels.layers import reference as layers
from rollout.kernels.layers.reference import rope_and_store_kv, scratch_size
from rollout.kernels.moe import reference as experts
from rollout.kernels.moe.reference import Experts, Router, Routing
from rollout.kernels.operands import Activation, Linear, Normed, RMSNorm, RopeArgs, Scratch
from rollout.kernels.tables import StepTokens

__all__ = [
    "activate_rows",
    "add",
    "add_and_norm",
    "add_branch",
    "fused_moe",
    "gate_heads",
    "gate_tokens",
    "gated_group_norm",
    "head",
    "project",
    "project_branch",
    "project_gated",
    "project_qkv",
    "rms_norm",
    "rope_and_store_kv",
    "scratch_size",
    "select_experts",
]


def _rows(x: Tensor) -> list[tuple[slice, Tensor]]:
    """Each row in memory of its own, because BLAS also looks at its alignment."""
    return [(slice(index, index + 1), x[index : index + 1].clone()) for index in range(len(x))]


def _at(layer: Linear, row: slice) -> Linear:
    return layer._replace(lora_args=layer.lora_args and layer.lora_args._replace(first=row.start))


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> Normed:
    for row, values in _rows(x):
        layers.rms_norm(values, norm, out[row])
    return Normed(out)


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    result = torch.empty_like(out[:1])
    for row, values in _rows(x.values):
        layers.linear(values, _at(layer, row), result)
        out[row] = result


def gate_heads(attended: Tensor, gated: Tensor) -> None:
    for row, gates in _rows(gated):
        layers.gate_heads(attended[row], gates)


def activate_rows(values: Tensor, activation: Activation, factors: Tensor | None = None, scale: float = 1.0) -> None:
    for row, _ in _rows(values):
        layers.activate_rows(values[row], activation, None if factors is None else factors[row], scale)


def gated_group_norm(values: Tensor, gates: Tensor, norm: RMSNorm, groups: int) -> None:
    for row, own in _rows(gates):
        layers.gated_group_norm(values[row], own, norm, groups)


def gate_tokens(values: Tensor, x: Tensor, weight: Tensor) -> None:
    for row, own in _rows(x):
        layers.gate_tokens(values[row], own, weight)


def project_branch(x: Tensor, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    project(Normed(x), layer, out, scratch, next_weight)


def project_qkv(
    x: Normed, layer: Linear, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    for row, values in _rows(x.values):
        own = rope_args._replace(tokens=StepTokens(*(field[row] for field in rope_args.tokens)))
        if rope_args.projected is not None:
            own = own._replace(projected=torch.empty_like(rope_args.projected[row]))
        result = torch.empty_like(qkv[row])
        layers.project_qkv(Normed(values), _at(layer, row), result, own, scratch, next_weight)
        qkv[row] = result
        if rope_args.projected is not None and own.projected is not None:
            rope_args.projected[row] = own.projected


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    scratch = scratch._replace(gate_up=scratch.gate_up[:1])
    for row, values in _rows(x.values):
        layers.project_gated(Normed(values), _at(layer, row), out[row], scratch, next_weight)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    for (row, values), (_, total) in zip(_rows(x), _rows(residual), strict=True):
        layers.linear(values, _at(layer, row), total, accumulate=True)
        residual[row] = total


def add_and_norm(
    x: Tensor, layer: Linear, residual: Tensor, norm: RMSNorm, scratch: Scratch, next_weight: Tensor
) -> Normed:
    add(x, layer, residual, scratch, next_weight)
    return rms_norm(residual, norm, scratch.normed)


def add_branch(
    branch: Tensor,
    post_norm: RMSNorm | None,
    scale: float,
    residual: Tensor,
    norm: RMSNorm | None,
    out: Tensor,
    gain: Tensor | None = None,
) -> Normed:
    for row, values in _rows(branch):
        layers.add_branch(values, post_norm, scale, residual[row], None, out[row], gain)
    return Normed(residual) if norm is None else rms_norm(residual, norm, out)


def head(x: Tensor, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    result = torch.empty_like(out[:1])
    for row, values in _rows(x):
        layers.head(values, weight, result, scratch)
        out[row] = result


def select_experts(routing: Routing, positions: Tensor, router: Router) -> None:
    for row, logits in _rows(routing.logits):
        own = routing._replace(logits=logits, topk_ids=routing.topk_ids[row], topk_weights=routing.topk_weights[row])
        experts.select_experts(own, positions[row], router)


def fused_moe(x: Tensor, weights: Experts, routing: Routing, residual: Tensor) -> None:
    for row, values in _rows(x):
        own = routing._replace(topk_ids=routing.topk_ids[row], topk_weights=routing.topk_weights[row])
        if weights.lora_args is not None:
            gate_up, down = (each._replace(first=row.start) for each in weights.lora_args)
            weights = weights._replace(lora_args=(gate_up, down))
        experts.fused_moe(values, weights, own, residual[row])
