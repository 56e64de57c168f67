"""What comes between the QKV projection and attention, in one kernel: the heads' norms, RoPE, and the cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import operands
from rollout.kernels.fp8.convert_triton import encode, magnitude_bits, scale_of
from rollout.kernels.launch_triton import launch_options, leave_room, masked_if, pdl_trigger, pdl_wait
from rollout.kernels.operands import RopeArgs

SLOW_ROTATION = tl.constexpr(operands.SLOW_ROTATION)


@triton.jit
def _rope_and_store_kv(
    qkv: tl.tensor,
    projected: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    key_bias: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LAYOUT: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A lane has two cells of a head. The first PAIRS lanes rotate theirs, and the others share the rest."""
    pdl_trigger(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    half = tl.arange(0, BLOCK_HALF)[None, :]
    in_half, rotates = half < DIM // 2, half < PAIRS
    lower, upper = half, half + DIM // 2
    if INTERLEAVED:
        lower, upper = 2 * half, 2 * half + 1
    elif 2 * PAIRS < DIM:
        lower, upper = tl.where(rotates, half, half + PAIRS), tl.where(rotates, half + PAIRS, upper)
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    position, slot = tl.load(positions + token), tl.load(slots + token)
    angles = rope + tl.maximum(position, 0) * (2 * PAIRS) + half
    cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + PAIRS, rotates, 0.0)
    if q_norm is not None:
        low_weight = tl.where(is_query, tl.load(q_norm + lower, in_half), tl.load(k_norm + lower, in_half))
        high_weight = tl.where(is_query, tl.load(q_norm + upper, in_half), tl.load(k_norm + upper, in_half))
        if OFFSET:
            low_weight, high_weight = low_weight.to(tl.float32) + OFFSET, high_weight.to(tl.float32) + OFFSET
    pdl_wait(USE_PDL)
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    target = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    source = target
    if LAYOUT == "gated":
        source = projected + (token * (2 * HEADS + 2 * KV_HEADS) + heads + tl.minimum(heads, HEADS)) * DIM
    elif LAYOUT == "qk":
        source = projected + (token * (HEADS + KV_HEADS) + tl.where(is_value, heads - KV_HEADS, heads)) * DIM
    elif LAYOUT == "q":
        source, inside = projected + (token * HEADS + heads) * DIM, is_query & in_half
    low = tl.load(source + lower, inside, other=0.0).to(tl.float32)
    high = tl.load(source + upper, inside, other=0.0).to(tl.float32)

    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        a, b = low * scale * low_weight, high * scale * high_weight
        if VALUE_NORM:
            low, high = low * scale, high * scale
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    tl.store(target + lower, low, inside & is_query)
    tl.store(target + upper, high, inside & is_query)
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + ((heads - HEADS) * PAGE + slot % PAGE) * DIM
    keep = masked_if(slot >= 0, inside & (heads >= HEADS))
    if key_bias is not None:
        first_cos, first_sin = (
            tl.load(rope + 2 * PAIRS + half, rotates, 1.0),
            tl.load(rope + 3 * PAIRS + half, rotates, 0.0),
        )
        slow = (heads >= HEADS) & (heads < HEADS + KV_HEADS) & in_half & (tl.abs(first_sin) < SLOW_ROTATION)
        low -= tl.load(key_bias + (heads - HEADS) * DIM + lower, slow, 0.0) * first_cos
        high -= tl.load(key_bias + (heads - HEADS) * DIM + upper, slow, 0.0) * first_cos
    if cache_scales is not None:
        step = scale_of(tl.where(inside, tl.maximum(magnitude_bits(low), magnitude_bits(high)), 0))
        low, high = encode(low / step), encode(high / step)
        scales = cache_scales + (slot // PAGE).to(tl.int64) * (PAGE_STRIDE // 4) + (heads - HEADS) * PAGE + slot % PAGE
        tl.store(scales + half, tl.broadcast_to(step, low.shape), keep & (half == 0))
    tl.store(stored + lower, low, keep)
    tl.store(stored + upper, high, keep)


def rope_and_store_kv(qkv: Tensor, rope_args: RopeArgs) -> None:
    tokens, rope, norms, cache, projected, interleaved, value_norm, cache_scales, key_bias = rope_args
    count, all_heads, dim = qkv.shape
    kv_heads, page_size = cache.shape[2:4]
    q_norm, eps, offset = (None, 0.0, 0) if norms is None else norms[0]
    kernel = _rope_and_store_kv[(count, triton.cdiv(all_heads, 16))](
        qkv,
        projected,
        tokens.positions,
        tokens.slots,
        rope,
        q_norm,
        None if norms is None else norms[1].weight,
        cache,
        cache_scales,
        key_bias,
        eps,
        OFFSET=offset,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=rope.shape[1] // 2,
        INTERLEAVED=interleaved,
        LAYOUT=rope_args.layout(qkv),
        VALUE_NORM=value_norm,
        PAGE=page_size,
        PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=16,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        **launch_options(qkv.device),
    )
    leave_room(kernel)
