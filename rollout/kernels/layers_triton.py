"""The Triton twin of `layers`. Large matrix products stay with cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import await_inputs, overlap
from rollout.kernels.layers import Linear, Norm, Scratch, head, linear, linear_add
from rollout.kernels.tables import StepTokens

__all__ = ["head", "linear_add", "norm_gated", "norm_linear", "rms_norm", "rotate_and_store"]


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    cells = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(OVERLAP)
    values = tl.load(x + cells, inside, other=0.0).to(tl.float32)
    tl.store(out + cells, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * scale, inside)


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> None:
    count, hidden = x.shape
    block = triton.next_power_of_2(hidden)
    _rms_norm[(count,)](
        x, norm.weight, out, norm.eps, HIDDEN=hidden, BLOCK=block, num_warps=4 if block <= 2048 else 8,
        **overlap(x.device),
    )  # fmt: skip


def norm_linear(x: Tensor, norm: Norm, layer: Linear, out: Tensor, scratch: Scratch) -> None:
    rms_norm(x, norm, scratch.normed)
    linear(scratch.normed, layer, out)


@triton.jit
def _silu_mul(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def norm_gated(x: Tensor, norm: Norm, layer: Linear, out: Tensor, scratch: Scratch) -> None:
    norm_linear(x, norm, layer, scratch.gate_up, scratch)
    count, width = out.shape
    _silu_mul[(count, triton.cdiv(width, 1024))](scratch.gate_up, out, WIDTH=width, BLOCK=1024, **overlap(x.device))


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, positions: tl.tensor, slots: tl.tensor, rope: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, cache: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    half = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = half < DIM // 2
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    await_inputs(OVERLAP)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    cells = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + half
    low = tl.load(cells, inside, other=0.0).to(tl.float32)
    high = tl.load(cells + DIM // 2, inside, other=0.0).to(tl.float32)

    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        a *= scale * tl.where(is_query, tl.load(q_norm + half, in_half), tl.load(k_norm + half, in_half))
        upper = half + DIM // 2
        b *= scale * tl.where(is_query, tl.load(q_norm + upper, in_half), tl.load(k_norm + upper, in_half))
    angles = rope + tl.maximum(position, 0) * DIM + half
    cos, sin = tl.load(angles, in_half), tl.load(angles + DIM // 2, in_half)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    tl.store(cells, low, inside & is_query)
    tl.store(cells + DIM // 2, high, inside & is_query)
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + ((heads - HEADS) * PAGE + slot % PAGE) * DIM + half
    keep = inside & (heads >= HEADS) & (slot >= 0)
    tl.store(stored, low, keep)
    tl.store(stored + DIM // 2, high, keep)


def rotate_and_store(
    qkv: Tensor, tokens: StepTokens, rope: Tensor, norms: tuple[Norm, Norm] | None, cache: Tensor
) -> None:
    count, all_heads, dim = qkv.shape
    kv_heads, page_size = cache.shape[2:4]
    q_norm, k_norm, eps = (None, None, 0.0) if norms is None else (norms[0].weight, norms[1].weight, norms[0].eps)
    _rotate_and_store[(count, triton.cdiv(all_heads, 16))](
        qkv, tokens.positions, tokens.slots, rope, q_norm, k_norm, cache, eps,
        HEADS=all_heads - 2 * kv_heads, KV_HEADS=kv_heads, DIM=dim, PAGE=page_size, PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=16, BLOCK_HALF=triton.next_power_of_2(dim // 2), **overlap(qkv.device),
    )  # fmt: skip
