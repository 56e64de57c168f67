"""All tensors are contiguous. Arithmetic is in fp32, rounded once."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """The halves of each head of [T, heads, dim], by angles [T, dim].

    With a `sign` of -1 that is the gradient, if both halves have the same angles.
    """
    low, high = x.float().chunk(2, 2)
    return (x.float() * cos[:, None] + torch.cat([-high, low], 2) * (sign * sin[:, None])).to(x.dtype)


def norm_and_rotate(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """RMSNorm of each head, and then `rotate`. Both halves have the same angles."""
    return rotate(functional.rms_norm(x.float(), weight.shape, weight.float(), eps), cos, sin, 1).to(x.dtype)


def norm_and_rotate_gradient(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Of `x` and of `weight`."""
    factor = (x.float().square().mean(2, keepdim=True) + eps).rsqrt()
    unit, outer = x * factor, rotate(gradient.float(), cos, sin, -1)
    inner = outer * weight
    d_x = factor * (inner - unit * (inner * unit).mean(2, keepdim=True))
    return d_x.to(x.dtype), (outer * unit).sum((0, 1)).to(weight.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up).to(gate.dtype)


def swiglu_gradient(gate: Tensor, up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    wide = gate.float()
    sigmoid = wide.sigmoid()
    return (sigmoid * (1 + wide * (1 - sigmoid)) * up * gradient).to(gate.dtype), (wide * sigmoid * gradient).to(
        up.dtype
    )
