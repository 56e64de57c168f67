"""`layers` and `experts` for the CPU's deterministic mode, one token at a time.

BLAS picks the order of its sums by the number of lines, and vectorised functions round the ends of arrays differently.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.kernels import experts, layers
from rollout.kernels.experts import Experts, Routing, route
from rollout.kernels.layers import Linear, Norm, Normed, Rotation, Scratch, scratch_size
from rollout.kernels.tables import StepTokens

__all__ = ["add", "add_and_norm", "head", "mix", "project_gated", "project_qkv", "rms_norm", "route", "scratch_size"]


def _lines(x: Tensor) -> list[tuple[slice, Tensor]]:
    """Each line in memory of its own, because BLAS also looks at its alignment."""
    return [(slice(index, index + 1), x[index : index + 1].clone()) for index in range(len(x))]


def _at(layer: Linear, line: slice) -> Linear:
    return layer._replace(low_rank=layer.low_rank and layer.low_rank._replace(first=line.start))


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> Normed:
    for line, values in _lines(x):
        layers.rms_norm(values, norm, out[line])
    return Normed(out)


def project_qkv(x: Normed, layer: Linear, qkv: Tensor, rotation: Rotation, scratch: Scratch, ahead: Tensor) -> None:
    for line, values in _lines(x.values):
        own = rotation._replace(tokens=StepTokens(*(field[line] for field in rotation.tokens)))
        result = torch.empty_like(qkv[line])
        layers.project_qkv(Normed(values), _at(layer, line), result, own, scratch, ahead)
        qkv[line] = result


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    scratch = scratch._replace(gate_up=scratch.gate_up[:1])
    for line, values in _lines(x.values):
        layers.project_gated(Normed(values), _at(layer, line), out[line], scratch, ahead)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    for (line, values), (_, total) in zip(_lines(x), _lines(residual), strict=True):
        layers.linear_add(values, _at(layer, line), total)
        residual[line] = total


def add_and_norm(x: Tensor, layer: Linear, residual: Tensor, norm: Norm, scratch: Scratch, ahead: Tensor) -> Normed:
    add(x, layer, residual, scratch, ahead)
    return rms_norm(residual, norm, scratch.normed)


def head(x: Tensor, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    result = torch.empty_like(out[:1])
    for line, values in _lines(x):
        layers.head(values, weight, result, scratch)
        out[line] = result


def mix(x: Tensor, weights: Experts, routing: Routing, residual: Tensor) -> None:
    for line, values in _lines(x):
        own = routing._replace(chosen=routing.chosen[line], shares=routing.shares[line])
        experts.mix(values, weights, own, residual[line])
