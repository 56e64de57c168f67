"""Norms, RoPE and SwiGLU as one kernel each, in the modules that are of the plain kind. Others keep their own."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollout.kernels import for_tensor
from rollout.kernels.attention.reference import ScoreMod
from rollout.models.mixers import AttentionSpec
from rollout.training.attention import tree_attention
from rollout.training.patches import Patches
from rollout.training.policy import Policy


def patch_fusions(patches: Patches, policy: Policy) -> None:
    spec = policy.spec

    def replace(module: nn.Module | None, forward: Any, **settings: Any) -> None:
        if _is_plain(module):
            patches.set(module, "forward", partial(forward, module, **settings))

    def is_plain_norm(norm: Any) -> bool:
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        # In 16 bits, 1 + weight would lose most of the weight.
        return _is_plain(norm) and eps == spec.norm_eps and not spec.norm_offset

    norms = [
        (policy.body, spec.names.final_norm),
        *((layer, name) for layer in policy.layers for name in spec.norms if name),
    ]
    for (module, mixer), rope in zip(
        policy.mixers, (rope for rope, mixer in zip(spec.rope, spec.attention, strict=True) if mixer), strict=True
    ):
        if isinstance(mixer, AttentionSpec):
            norms += [(module, name) for name in spec.names.qk_norms if mixer.qk_norm]
            plain = (
                mixer == AttentionSpec(mixer.cache, mixer.qk_norm)
                and mixer.qk_norm != "whole"
                and not spec.scales.score_cap
            )
            if plain and 2 * len(rope.frequencies) == mixer.cache.dim and not (spec.interleaved_rope or spec.fused_qkv):
                names = spec.names.qk_norms if mixer.qk_norm else ()
                heads = [getattr(module, name) for name in names]
                # A hook on a norm would see its output rotated.
                fused = all(is_plain_norm(norm) and not norm._forward_hooks for norm in heads)
                replace(module, _attention, dim=mixer.cache.dim, norms=heads, fused=fused, output=spec.names.output)
    for parent, name in norms:
        if is_plain_norm(norm := getattr(parent, name, None)):
            replace(norm, _rms_norm, eps=spec.norm_eps)
    if spec.activation == "silu" and len(spec.names.gate_up) == 2:
        for layer, size in zip(policy.layers, spec.intermediate_size, strict=True):
            mlp = getattr(layer, spec.names.mlp) if size else None
            activation = getattr(mlp, "act_fn", None)  # a hook on it, or another in its place, must still be called
            if activation is None or (type(activation).__name__.startswith("SiLU") and not activation._forward_hooks):
                replace(mlp, _mlp, names=(*spec.names.gate_up, spec.names.down))


def _is_plain(module: nn.Module | None) -> bool:
    if module is None or "forward" in vars(module):
        return False
    return bool(type(module).forward.__module__.startswith("transformers."))


def _rms_norm(module: Any, x: Tensor, *angles: Tensor, eps: float) -> Tensor:
    """torch's is one kernel on a GPU, if the two dtypes are the same. With `angles`, RoPE follows."""
    if angles:
        normed: Tensor = _normed_and_rotated(x, module.weight, eps, *angles)
        return normed
    dtype = torch.promote_types(x.dtype, module.weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        return functional.rms_norm(x.to(dtype), x.shape[-1:], module.weight.to(dtype), eps)


@torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
def _gated(gate: Tensor, up: Tensor) -> Any:
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())


@torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _Rotate.apply(x.contiguous(), cos, sin)


@torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
def _normed_and_rotated(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Any:
    return _NormAndRotate.apply(x.contiguous(), weight, cos, sin, eps)


def _mlp(module: nn.Module, x: Tensor, *, names: tuple[str, str, str]) -> Tensor:
    gate, up, down = map(module.get_submodule, names)
    result: Tensor = down(_gated(gate(x), up(x)))
    return result


def _attention(
    module: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    dim: int,
    norms: list[nn.Module],
    fused: bool,
    output: str,
    **_: Any,
) -> tuple[Tensor, None]:
    count = hidden_states.shape[1]
    q, k, v = (each(hidden_states).view(count, -1, dim) for each in (module.q_proj, module.k_proj, module.v_proj))
    angles = [each[0].contiguous() for each in position_embeddings]
    if norms and fused:
        q, k = (norm(each, *angles) for norm, each in zip(norms, (q, k), strict=True))
    else:
        if norms:
            q, k = (norm(each[None]).squeeze(0) for norm, each in zip(norms, (q, k), strict=True))
        q, k = (_rotated(each, *angles) for each in (q, k))
    attended = tree_attention(module, q, k, v, ScoreMod(module.scaling))
    return getattr(module, output)(attended.reshape(1, count, -1)), None


class _NormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Any:
        ctx.save_for_backward(x, weight, cos, sin)
        ctx.eps = eps
        with torch.cuda.device_of(x):
            return for_tensor("elementwise", x).norm_and_rotate(x, weight, eps, cos, sin)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, *angles = ctx.saved_tensors
        kernels = for_tensor("elementwise", x)
        return *kernels.norm_and_rotate_gradient(x, weight, ctx.eps, *angles, gradient.contiguous()), None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        with torch.cuda.device_of(x):  # where Triton launches
            return for_tensor("elementwise", x).rotate(x, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return for_tensor("elementwise", gradient).rotate(gradient.contiguous(), *ctx.saved_tensors, -1), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gate, up)
        with torch.cuda.device_of(gate):
            return for_tensor("elementwise", gate).swiglu(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return for_tensor("elementwise", gradient).swiglu_gradient(*ctx.saved_tensors, gradient.contiguous())
