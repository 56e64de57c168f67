"""The causal convolution of Mamba-2 and LFM2. A row's last inputs are kept in a ring, at position modulo its width."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.sequences import Sequences, chunks
from rollout.kernels.tables import StepTokens


class Conv(NamedTuple):
    weight: Tensor  # [channels, 1, width]
    bias: Tensor | None
    # If gated, the input is B, C and x side by side, and the result C * conv(B * x). If not, it is silu(conv(x)).
    gated: bool


def short_conv(x: Tensor, conv: Conv, ring: Tensor, tokens: StepTokens, plan: Sequences, out: Tensor) -> None:
    """To `out` [T, channels], with `ring` [slots, width, channels]."""
    width = ring.shape[1]
    for indices, slots, starts in chunks(tokens, plan, [ring]):
        inputs, length = x[indices], indices.shape[1]
        if conv.gated:
            before_gate, after_gate, inputs = inputs.chunk(3, -1)
            inputs = before_gate * inputs
        before = starts[:, None] + torch.arange(-width, 0, device=starts.device)  # [E, width] positions
        history = torch.where((before >= 0)[:, :, None], ring[slots[:, None], before % width], 0)
        whole = torch.cat([history, inputs], 1)
        ring[slots[:, None], (before + length) % width] = whole[:, -width:]
        products = [whole[:, 1 + tap : 1 + tap + length] * conv.weight[:, 0, tap].float() for tap in range(width)]
        total = torch.stack(products).sum(0) + (0 if conv.bias is None else conv.bias)
        out[indices] = (after_gate * total if conv.gated else functional.silu(total)).to(out.dtype)
