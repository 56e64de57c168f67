"""RMSNorm and RoPE on the generic path. In transformers they make up two thirds of a layer's kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.kernels import Kernels, for_tensor
from rollout.kernels.layers import reference
from rollout.kernels.operands import RMSNorm

_ROPE = "apply_rotary_pos_emb"
# They serve kernels from the hub and old keywords, neither of which the engine's own copy of a model has.
_IDLE_WRAPPERS = ("kernels.", "transformers.utils.deprecation")


class Fusions(NamedTuple):
    norms: Mapping[nn.Module, tuple[float, int]]  # each with its eps and offset
    attentions: Mapping[nn.Module, Callable[..., Any]]  # each with its own forward, which now calls our RoPE


def find_fusions(body: nn.Module) -> Fusions:
    """The modules that compute what our kernels do, told by their results."""
    modules: list[Any] = list(body.modules())
    norms = {module: found for module in modules if (found := _as_rms_norm(module)) is not None}
    kinds: set[Any] = set(map(type, modules))
    forwards = {kind: _with_our_rope(kind.forward) for kind in kinds}
    plain = [module for module in modules if "forward" not in vars(module)]
    return Fusions(norms, {module: partial(own, module) for module in plain if (own := forwards[type(module)])})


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


def _with_our_rope(forward: Any) -> Callable[..., Any] | None:
    """A copy with other globals. The originals are the trainer's too, and stay as they are."""
    while getattr(forward, "__globals__", {}).get("__name__", "").startswith(_IDLE_WRAPPERS):
        forward = getattr(forward, "__wrapped__", None)
    if not isinstance(forward, FunctionType) or _ROPE not in forward.__code__.co_names:
        return None
    own = forward.__globals__.get(_ROPE)
    values = torch.arange(64, dtype=torch.float32, device="cpu").sin()
    probe = *values[:48].view(2, 1, 3, 2, 4), *values[48:].view(2, 1, 2, 4)
    try:
        torch.testing.assert_close(own(*probe), _rope(own, *probe))  # type: ignore[misc]
    except Exception:  # it pairs other cells, or takes other arguments
        return None
    names = {**forward.__globals__, _ROPE: partial(_rope, own)}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rope(own: Any, *args: Any, **kwargs: Any) -> Any:
    """Of queries and keys [1, heads, T, dim], by cosines and sines [1, T, dim]."""
    if kwargs or len(args) != 4:
        return own(*args, **kwargs)
    q, k, cos, sin = args
    whole = all(x.ndim == 4 and x[:, 0].shape == cos.shape == sin.shape and x.dtype == cos.dtype for x in (q, k))
    if not whole or len(q) != 1:
        return own(*args)
    rotate, angles = for_tensor("elementwise", q).rotate, (cos[0].contiguous(), sin[0].contiguous())
    return tuple(rotate(x[0].transpose(0, 1).contiguous(), *angles, 1).transpose(0, 1)[None] for x in (q, k))


@contextmanager
def fusing(fusions: Fusions, kernels: Kernels) -> Iterator[None]:
    """Only within the block, so that the check at load compares them with the model's own."""
    forwards = dict(fusions.attentions)
    for module, settings in fusions.norms.items():
        forwards[module] = partial(_forward, kernels, module.forward, RMSNorm(module.weight, *settings))  # type: ignore[arg-type]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _forward(kernels: Kernels, own: Callable[..., Tensor], norm: RMSNorm, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 1 or args[0].dtype != norm.weight.dtype:
        return own(*args, **kwargs)
    lines = args[0].contiguous().view(-1, len(norm.weight))
    normed: Tensor = kernels.layers.rms_norm(lines, norm, torch.empty_like(lines)).values
    return normed.view(args[0].shape)
