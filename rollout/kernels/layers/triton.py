"""The layers in Triton. GEMMs with few tokens go to `gemm.fused_triton`; the others stay with cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gemm import fused_triton as fused
from rollout.kernels.gemm.fused_triton import scratch_size
from rollout.kernels.launch_triton import launch_options, masked_if, pdl_wait
from rollout.kernels.layers import reference as layers
from rollout.kernels.layers.reference import linear
from rollout.kernels.lora import triton as lora_triton
from rollout.kernels.operands import Linear, Normed, RMSNorm, RopeArgs, Scratch

__all__ = ["add", "add_and_norm", "head", "project_gated", "project_qkv", "rms_norm", "scratch_size"]


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    pdl_wait(USE_PDL)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * scale, inside)


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> Normed:
    count, hidden = x.shape
    _rms_norm[(count,)](
        x, norm.weight, out, norm.eps, HIDDEN=hidden, BLOCK=triton.next_power_of_2(hidden), **launch_options(x.device)
    )
    return Normed(out)


def project_qkv(
    x: Normed, layer: Linear, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    if not fused.fits(scratch):
        linear(x.values, layer, qkv.flatten(1), lora_triton.add)
    elif fused.can_fuse_rope(rope_args) and not scratch.batch_invariant:
        fused.project_rope(x, layer, qkv, rope_args, scratch, next_weight)
        return
    else:
        fused.project(x, layer, qkv, scratch, next_weight)
    rope_and_store_kv(qkv, rope_args)


def head(x: Tensor, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    if scratch.batch_invariant or (len(x) <= 4 and fused.fits(scratch) and weight.numel() < 1 << 31):
        fused.project(Normed(x), Linear(weight, None), out, scratch, next_weight=weight[:0])
    else:
        layers.head(x, weight, out, scratch)


def add_and_norm(
    x: Tensor, layer: Linear, residual: Tensor, norm: RMSNorm, scratch: Scratch, next_weight: Tensor
) -> Normed:
    if fused.fits(scratch) and not scratch.batch_invariant:
        return fused.add_and_norm(x, layer, residual, norm, scratch, next_weight)
    add(x, layer, residual, scratch, next_weight)
    return rms_norm(residual, norm, scratch.normed)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.add(x, layer, residual, scratch, next_weight)
    else:
        linear(x, layer, residual, lora_triton.add, accumulate=True)


@triton.jit
def _silu_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project_gated(x, layer, out, scratch, next_weight)
        return
    linear(x.values, layer, scratch.gate_up, lora_triton.add)
    count, width = out.shape
    _silu_mul[(count, triton.cdiv(width, 2048))](
        scratch.gate_up, out, WIDTH=width, BLOCK=2048, **launch_options(out.device)
    )


@triton.jit
def _rope_and_store_kv(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    cache: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    half = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = half < DIM // 2
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    position, slot = tl.load(positions + token), tl.load(slots + token)
    angles = rope + tl.maximum(position, 0) * DIM + half
    cos, sin = tl.load(angles, in_half), tl.load(angles + DIM // 2, in_half)
    if q_norm is not None:
        upper = half + DIM // 2
        low_weight = tl.where(is_query, tl.load(q_norm + half, in_half), tl.load(k_norm + half, in_half))
        high_weight = tl.where(is_query, tl.load(q_norm + upper, in_half), tl.load(k_norm + upper, in_half))
    pdl_wait(USE_PDL)
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    qkv_ptrs = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + half
    low = tl.load(qkv_ptrs, inside, other=0.0).to(tl.float32)
    high = tl.load(qkv_ptrs + DIM // 2, inside, other=0.0).to(tl.float32)

    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        a, b = low * scale * low_weight, high * scale * high_weight
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    tl.store(qkv_ptrs, low, inside & is_query)
    tl.store(qkv_ptrs + DIM // 2, high, inside & is_query)
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + ((heads - HEADS) * PAGE + slot % PAGE) * DIM + half
    keep = masked_if(slot >= 0, inside & (heads >= HEADS))
    tl.store(stored, low, keep)
    tl.store(stored + DIM // 2, high, keep)


def rope_and_store_kv(qkv: Tensor, rope_args: RopeArgs) -> None:
    tokens, rope, norms, cache = rope_args
    count, all_heads, dim = qkv.shape
    kv_heads, page_size = cache.shape[2:4]
    q_norm, k_norm, eps = (None, None, 0.0) if norms is None else (norms[0].weight, norms[1].weight, norms[0].eps)
    _rope_and_store_kv[(count, triton.cdiv(all_heads, 16))](
        qkv,
        tokens.positions,
        tokens.slots,
        rope,
        q_norm,
        k_norm,
        cache,
        eps,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAGE=page_size,
        PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=16,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        **launch_options(qkv.device),
    )
