"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), between a layer's input and output projections.

Each value head has a state S [key_dim, value_dim]. With q and k of length one, a token does

    S *= exp(g);  S += outer(k, beta * (v - k @ S));  out = q @ S / sqrt(key_dim)

Queries, keys and values first go through a causal convolution and SiLU. Its last inputs are kept in a ring, at their
position modulo its width. Value heads that share a key head each have a copy of its inputs, so none waits for another.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.operands import RMSNorm
from rollout.kernels.sequences import Sequences, chunks
from rollout.kernels.tables import StepTokens

L2_EPS = 1e-6


class GatedDeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # The projection gives all q, k, v, z, b and a in turn. Or, if interleaved, the q, k, v and z of each key head, and
    # then the b and a of each.
    interleaved: bool

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the convolution: queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        """Of the projection."""
        return sum(self.channels) + self.value_heads * (self.value_dim + 2)


class GatedDeltaWeights(NamedTuple):
    shape: GatedDeltaShape
    conv: Tensor  # [channels, 1, conv_width]
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: RMSNorm  # of each head's output


class RecurrentState(NamedTuple):
    """One layer's."""

    ring: Tensor  # [slots, value_heads, conv_width, 2 * key_dim + value_dim]
    matrix: Tensor  # fp32 [slots, value_heads, key_dim, value_dim]


def gated_delta(
    projected: Tensor,
    weights: GatedDeltaWeights,
    state: RecurrentState,
    tokens: StepTokens,
    plan: Sequences,
    convolved: Tensor,
    out: Tensor,
) -> None:
    """From `projected` [T, width] to `out` [T, value_heads * value_dim].

    `convolved` is scratch: [T, value_heads, 2 * key_dim + value_dim].
    """
    for indices, slots, starts in chunks(tokens, plan, state):
        out[indices] = _chunk(projected[indices], weights, state, slots, starts).to(out.dtype)


def _chunk(
    projected: Tensor, weights: GatedDeltaWeights, state: RecurrentState, slots: Tensor, starts: Tensor
) -> Tensor:
    """L tokens of E rows at once: [E, L, width] to [E, L, value_heads * value_dim]."""
    shape = weights.shape
    inputs, z, b, a = _split(projected, shape)
    q, k, v = _convolve(inputs, weights, state.ring, slots, starts).split([shape.key_dim] * 2 + [shape.value_dim], -1)
    q = _unit(q) * shape.key_dim**-0.5
    k = _unit(k)
    beta = b.float().sigmoid()
    g = -weights.a_log.float().exp()[:, None, None] * functional.softplus(a.float() + weights.dt_bias[:, None, None])
    total = g.double().cumsum(2)  # [E, heads, L, 1]. Differences of large sums would lose fp32's digits
    decay = (total - total.mT).float().clamp(max=0).exp().tril()  # from each token to each later one
    since_start = total.float().exp()
    matrix = torch.where((starts > 0)[:, None, None, None], state.matrix[slots], 0)
    # What each token adds depends on what the earlier ones have added, which is a triangular system.
    errors = beta * (v - since_start * (k @ matrix))
    updates = torch.linalg.solve_triangular(beta * (k @ k.mT) * decay, errors, upper=False, unitriangular=True)
    mixed = since_start * (q @ matrix) + (q @ k.mT * decay) @ updates
    state.matrix[slots] = since_start[:, :, -1:] * matrix + (k * decay[:, :, -1, :, None]).mT @ updates
    normed = mixed * torch.rsqrt(mixed.square().mean(-1, keepdim=True) + weights.norm.eps) * weights.norm.weight
    return (normed * functional.silu(z.float())).transpose(1, 2).flatten(2)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _by_value_head(q: Tensor, k: Tensor, v: Tensor, shape: GatedDeltaShape) -> Tensor:
    """From [..., channels] each to [..., value_heads, 2 * key_dim + value_dim]."""
    shared = torch.cat([each.unflatten(-1, (shape.key_heads, -1)) for each in (q, k)], -1)
    shared = shared.repeat_interleave(shape.value_heads // shape.key_heads, -2)
    return torch.cat([shared, v.unflatten(-1, (shape.value_heads, -1))], -1)


def _split(projected: Tensor, shape: GatedDeltaShape) -> list[Tensor]:
    """The convolution's inputs, z, b and a, each as [E, value_heads, L, ...]."""
    groups = shape.key_heads if shape.interleaved else 1

    def parts(columns: Tensor, sizes: list[int]) -> list[Tensor]:
        grouped = columns.unflatten(-1, (groups, -1))
        return [part.flatten(-2) for part in grouped.split([size // groups for size in sizes], -1)]

    heads = shape.value_heads
    q, k, v, z = parts(projected[..., : -2 * heads], [*shape.channels, shape.channels[2]])
    b, a = parts(projected[..., -2 * heads :], [heads, heads])
    others = (each.unflatten(-1, (heads, -1)) for each in (z, b, a))
    return [each.transpose(1, 2) for each in (_by_value_head(q, k, v, shape), *others)]


def _convolve(inputs: Tensor, weights: GatedDeltaWeights, ring: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
    width, length = weights.shape.conv_width, inputs.shape[2]
    before = starts[:, None] + torch.arange(-width, 0, device=starts.device)  # [E, width] positions
    history = torch.where((before >= 0)[:, :, None, None], ring[slots[:, None], :, before % width], 0)
    whole = torch.cat([history.transpose(1, 2), inputs], 2)
    ring[slots[:, None], :, (before + length) % width] = whole[:, :, -width:].transpose(1, 2)
    q, k, v = weights.conv[:, 0].T.float().split(list(weights.shape.channels), -1)
    taps = _by_value_head(q, k, v, weights.shape)  # [width, value_heads, channels of one]
    products = [whole[:, :, 1 + tap : 1 + tap + length] * taps[tap, :, None] for tap in range(width)]
    return functional.silu(torch.stack(products).sum(0))
