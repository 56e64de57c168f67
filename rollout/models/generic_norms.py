"""RMSNorm on the generic path. transformers' takes about eight kernels, which makes it half of a layer's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.kernels import Kernels
from rollout.kernels.layers import reference
from rollout.kernels.operands import RMSNorm

Norms = Mapping[nn.Module, tuple[float, int]]  # each with its eps and offset


def find_norms(body: nn.Module) -> Norms:
    """The modules that compute what our kernel does, whatever they are called."""
    return {module: found for module in body.modules() if (found := _as_rms_norm(module)) is not None}


def _as_rms_norm(module: Any) -> tuple[float, int] | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None
    ramp = torch.linspace(0.5, 1.5, len(module.weight), dtype=torch.float32, device=module.weight.device)
    x = torch.stack([ramp.square(), ramp * eps**0.5])[None]  # a mean that is not zero, and a line on which eps tells
    try:
        own = torch.func.functional_call(module, {"weight": ramp}, (x,))
    except Exception:  # it takes a gate too, or another layout
        return None
    for offset in (0, 1):
        ours = reference.rms_norm(x, RMSNorm(ramp, eps, offset), torch.empty_like(x)).values
        if isinstance(own, Tensor) and own.shape == x.shape and torch.allclose(own.float(), ours, rtol=1e-5):
            return eps, offset
    return None


@contextmanager
def fusing(norms: Norms, kernels: Kernels) -> Iterator[None]:
    """Only within the block, so that the check at load compares them with the model's own."""
    for module, settings in norms.items():
        vars(module)["forward"] = partial(_forward, kernels, module.forward, RMSNorm(module.weight, *settings))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for module in norms:
            del vars(module)["forward"]


def _forward(kernels: Kernels, own: Callable[..., Tensor], norm: RMSNorm, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or args[0].dtype != norm.weight.dtype:
        return own(*args, **kwargs)
    lines = args[0].contiguous().view(-1, len(norm.weight))
    normed: Tensor = kernels.layers.rms_norm(lines, norm, torch.empty_like(lines)).values
    return normed.view(args[0].shape)
