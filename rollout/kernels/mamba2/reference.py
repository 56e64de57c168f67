"""Mamba-2's selective scan (Dao and Gu, 2024), after its convolution.

Each head has a state S [head_dim, state_dim], and shares B and C with its group. With a step dt > 0, a token does
    S *= exp(-dt * exp(a_log));  S += outer(dt * x, B);  out = S @ C + D * x
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.sequences import Sequences, chunks
from rollout.kernels.tables import StepTokens


class Scan(NamedTuple):
    # Each is [heads].
    a_log: Tensor
    d: Tensor
    dt_bias: Tensor
    dt_limits: tuple[float, float]


def selective_scan(
    convolved: Tensor, dt: Tensor, scan: Scan, states: Tensor, tokens: StepTokens, plan: Sequences, out: Tensor
) -> None:
    """From x, B and C side by side, and `dt` [T, heads], to `out` [T, heads * head_dim].

    `states` is fp32 [slots, heads, head_dim, state_dim].
    """
    _, heads, dim, state_dim = states.shape
    for indices, slots, starts in chunks(tokens, plan, [states]):
        inputs = convolved[indices].float()
        # Each is [E, heads, L, ...].
        x = inputs[..., : heads * dim].unflatten(-1, (heads, dim)).transpose(1, 2)
        shared = inputs[..., heads * dim :].unflatten(-1, (2, -1, state_dim)).permute(2, 0, 3, 1, 4)
        b, c = shared.repeat_interleave(heads // shared.shape[2], 2)
        step = functional.softplus(dt[indices].float() + scan.dt_bias).clamp(*scan.dt_limits).mT[..., None]
        # Differences of large sums would lose fp32's digits.
        total = (-scan.a_log.float().exp()[:, None, None] * step).double().cumsum(2)
        decay = (total - total.mT).float().clamp(max=0).exp().tril()  # from each token to each later one
        since_start = total.float().exp()
        state = torch.where((starts > 0)[:, None, None, None], states[slots], 0)
        mixed = since_start * (c @ state.mT) + (c @ b.mT * decay) @ (step * x) + scan.d[:, None, None] * x
        states[slots] = since_start[:, :, -1:] * state + (step * x * decay[:, :, -1, :, None]).mT @ b
        out[indices] = mixed.transpose(1, 2).flatten(2).to(out.dtype)
