"""The parts of a decoder layer other than attention. Elementwise arithmetic is in fp32, rounded once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.tables import StepTokens


class Linear(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Scratch(NamedTuple):
    """Room for what a fused kernel would never write down."""

    normed: Tensor  # [T, hidden]
    gate_up: Tensor  # [T, 2 * intermediate]


def linear(x: Tensor, layer: Linear, out: Tensor) -> None:
    if layer.bias is None:
        torch.mm(x, layer.weight.T, out=out)
    else:
        torch.addmm(layer.bias, x, layer.weight.T, out=out)


def linear_add(x: Tensor, layer: Linear, residual: Tensor) -> None:
    """residual += layer(x)"""
    residual.addmm_(x, layer.weight.T)
    if layer.bias is not None:
        residual += layer.bias


def _normed(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    out.copy_(_normed(x, norm))


def norm_linear(x: Tensor, norm: Norm, layer: Linear, out: Tensor, scratch: Scratch) -> None:
    """out = layer(norm(x))"""
    rms_norm(x, norm, scratch.normed)
    linear(scratch.normed, layer, out)


def norm_gated(x: Tensor, norm: Norm, layer: Linear, out: Tensor, scratch: Scratch) -> None:
    """out = silu(gate) * up, where gate and up are the halves of layer(norm(x))"""
    norm_linear(x, norm, layer, scratch.gate_up, scratch)
    gate, up = scratch.gate_up.float().chunk(2, dim=1)
    out.copy_(functional.silu(gate) * up)


def head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Logits [S, vocab] in fp32, whatever the model's dtype."""
    if x.dtype == torch.float32:
        torch.mm(x, weight.T, out=out)
    elif x.is_cuda:
        torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
    else:
        out.copy_(x @ weight.T)


def rotate_and_store(
    qkv: Tensor, tokens: StepTokens, rope: Tensor, norms: tuple[Norm, Norm] | None, cache: Tensor
) -> None:
    """Norm and rotate queries and keys; leave the queries in place, and write keys and values to their slots.

    `qkv` is [T, heads + 2 * kv_heads, dim]. `rope` is fp32 [context, dim], cosines then sines.
    `cache` is one layer's [pages, 2, kv_heads, page_size, dim].
    """
    kv_heads, page_size = cache.shape[2:4]
    heads = qkv.shape[1] - 2 * kv_heads
    both = qkv[:, :-kv_heads].float()
    if norms is not None:
        both = torch.cat([_normed(both[:, :heads], norms[0]), _normed(both[:, heads:], norms[1])], dim=1)
    cos, sin = rope[tokens.positions.clamp(min=0), None].chunk(2, dim=-1)
    low, high = both.chunk(2, dim=-1)
    qkv[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    live = tokens.slots >= 0
    slots = tokens.slots[live].long()
    cache[slots // page_size, :, :, slots % page_size] = qkv[live, heads:].unflatten(1, (2, kv_heads))
