"""The parts of a decoder layer other than attention. Elementwise arithmetic is in fp32, rounded once."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.activations import activation_of
from rollout.kernels.fp8 import reference as fp8
from rollout.kernels.lora import reference as lora
from rollout.kernels.operands import SLOW_ROTATION, Activation, Linear, Normed, RMSNorm, RopeArgs, Scratch

Adapt = Callable[[Tensor, lora.LoRAArgs, Tensor], None]


def scratch_size(hidden: int) -> tuple[int, int, int]:
    return 1, 1, 1


def linear(x: Tensor, layer: Linear, out: Tensor, adapt: Adapt = lora.add, *, accumulate: bool = False) -> None:
    layer.gemm(x, layer.weight, layer.scales, layer.bias, out, accumulate)
    if layer.lora_args is not None:
        adapt(x, layer.lora_args, out)


def _normed(x: Tensor, norm: RMSNorm) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * (norm.weight.float() + norm.offset)


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> Normed:
    return Normed(out.copy_(_normed(x, norm)))


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    """Here and below, `next_weight` is the weights of the next GEMM, which a kernel may start to fetch."""
    linear(x.values, layer, out)


def project_branch(x: Tensor, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    project(Normed(x), layer, out, scratch, next_weight)


def project_qkv(
    x: Normed, layer: Linear, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    linear(x.values, layer, (qkv if rope_args.projected is None else rope_args.projected).flatten(1))
    rope_and_store_kv(qkv, rope_args)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    """out = activation(gate) * up, where gate and up are the halves of layer(x)"""
    linear(x.values, layer, scratch.gate_up)
    gate, up = scratch.gate_up.float().chunk(2, dim=1)
    out.copy_(activation_of(gate, scratch.activation) * up)


def activate_rows(values: Tensor, activation: Activation, factors: Tensor | None = None, scale: float = 1.0) -> None:
    """values [T, width] = activation(values) * factors * scale"""
    values.copy_(activation_of(values.float(), activation) * (scale if factors is None else scale * factors.float()))


def add_and_norm(
    x: Tensor, layer: Linear, residual: Tensor, norm: RMSNorm, scratch: Scratch, next_weight: Tensor
) -> Normed:
    """residual += layer(x), and then its norm for the next projection."""
    linear(x, layer, residual, accumulate=True)
    return rms_norm(residual, norm, scratch.normed)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    """The same without the norm."""
    linear(x, layer, residual, accumulate=True)


def add_branch(
    branch: Tensor,
    post_norm: RMSNorm | None,
    scale: float,
    residual: Tensor,
    norm: RMSNorm | None,
    out: Tensor,
    gain: Tensor | None = None,
) -> Normed:
    """residual = (residual + scale * post_norm(branch)) * gain, and then its norm, if any, for the next projection."""
    total = residual + scale * (branch.float() if post_norm is None else _normed(branch, post_norm))
    residual.copy_(total if gain is None else total * gain)
    return Normed(residual) if norm is None else rms_norm(residual, norm, out)


def head(x: Tensor, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    """Logits [S, vocab] in fp32, whatever the model's dtype."""
    if x.dtype == torch.float32:
        linear(x, Linear(weight, None), out)
    elif x.is_cuda:
        torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
    else:
        out.copy_(x @ weight.T)


def rope_and_store_kv(qkv: Tensor, rope_args: RopeArgs) -> None:
    """Norm and rotate queries and keys; leave the queries in place, and write keys and values to their slots.

    `qkv` is [T, heads + 2 * kv_heads, dim].
    """
    tokens, rope, norms, cache, projected, interleaved, value_norm, *_ = rope_args
    kv_heads = cache.shape[2]
    heads, layout = qkv.shape[1] - 2 * kv_heads, rope_args.layout(qkv)
    source = (qkv if projected is None else projected).float()
    if layout == "gated":
        source = torch.cat([source[:, : 2 * heads : 2], source[:, 2 * heads :]], dim=1)
    q, k, v = source[:, :heads], source[:, heads : heads + kv_heads], source[:, -kv_heads:]
    if norms is not None:
        q, k = _normed(q, norms[0]), _normed(k, norms[1])
        v = _normed(v, norms[1]._replace(weight=torch.ones_like(norms[1].weight), offset=0)) if value_norm else v
    qkv[:, :heads] = rotate(q, rope, tokens.positions, interleaved)
    if layout != "q":
        _store_kv(rotate(k, rope, tokens.positions, interleaved), v, rope_args)


def _store_kv(keys: Tensor, values: Tensor, rope_args: RopeArgs) -> None:
    cache, live = rope_args.cache, rope_args.tokens.slots >= 0
    slots, page_size = rope_args.tokens.slots[live].long(), cache.shape[3]
    cells = slots // page_size, slice(None), slice(None), slots % page_size
    if rope_args.cache_scales is None:
        cache[cells] = torch.stack([keys, values], 1)[live].to(cache.dtype)
        return
    if rope_args.key_bias is not None:
        cos, sin = rope_args.rope[1].chunk(2)
        slow = torch.where(sin.abs() < SLOW_ROTATION, cos, 0)
        slow = slow.repeat_interleave(2) if rope_args.interleaved else slow.repeat(2)
        unrotated = keys.shape[2] - len(slow)
        keys = keys - rope_args.key_bias.view(keys.shape[1:]) * functional.pad(slow, (0, unrotated), value=1)
    cache[cells], rope_args.cache_scales[cells] = fp8.quantize(torch.stack([keys, values], 1)[live])


def rotate(x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the first cells of each head of [T, heads, dim], in fp32."""
    x = x.to(torch.float32, copy=True)
    cos, sin = rope[positions.clamp(min=0), None].chunk(2, dim=-1)
    rotated = x[..., : rope.shape[1]]
    pairs = rotated.unflatten(-1, (-1, 2)) if interleaved else rotated.unflatten(-1, (2, -1)).mT
    low, high = pairs.unbind(-1)
    pairs.copy_(torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-1))
    return x


def gated_group_norm(values: Tensor, gates: Tensor, norm: RMSNorm, groups: int) -> None:
    """values [T, width] = norm(values * silu(gates)), with each of so many groups of columns normed by itself."""
    grouped = (values * functional.silu(gates.float())).unflatten(1, (groups, -1))
    values.copy_(_normed(grouped, norm._replace(weight=norm.weight.view(groups, -1))).flatten(1))


def gate_heads(attended: Tensor, gated: Tensor) -> None:
    """attended [T, heads, dim] *= sigmoid of each head's gate, from `RopeArgs.projected`."""
    attended.copy_(attended * gated[:, 1 : 2 * attended.shape[1] : 2].float().sigmoid())


def gate_tokens(values: Tensor, x: Tensor, weight: Tensor) -> None:
    """values [T, width] *= sigmoid(x @ weight.T), for a weight [1, hidden]."""
    values.copy_(values * (x.float() @ weight.float().T).sigmoid())
