"""The activations of MLPs and experts, in torch."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from rollout.kernels.operands import Activation


def activation_of(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh") if activation == "gelu" else functional.silu(x)
