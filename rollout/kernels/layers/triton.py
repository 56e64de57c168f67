"""The layers in Triton. GEMMs with few tokens go to `gemm.fused_triton`; the others stay with cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.gemm import fused_triton as fused
from rollout.kernels.gemm.fused_triton import activate, scratch_size
from rollout.kernels.launch_triton import launch_options, masked_if, pdl_wait
from rollout.kernels.layers import reference as layers
from rollout.kernels.layers.reference import linear
from rollout.kernels.lora import triton as lora_triton
from rollout.kernels.operands import Linear, Normed, RMSNorm, RopeArgs, Scratch

__all__ = [
    "add",
    "add_and_norm",
    "add_branch",
    "gate_heads",
    "gate_tokens",
    "head",
    "project",
    "project_branch",
    "project_gated",
    "project_qkv",
    "rms_norm",
    "rope_and_store_kv",
    "scratch_size",
]


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * STRIDE + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    if OFFSET:
        scale += OFFSET
    pdl_wait(USE_PDL)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * scale, inside)


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> Normed:
    count, hidden = x.shape
    assert count == 1 or x.stride(0) == out.stride(0)
    _rms_norm[(count,)](
        x,
        norm.weight,
        out,
        norm.eps,
        OFFSET=norm.offset,
        STRIDE=x.stride(0),
        HIDDEN=hidden,
        BLOCK=triton.next_power_of_2(hidden),
        **launch_options(x.device),
    )
    return Normed(out)


@triton.jit
def _add_branch(
    branch: tl.tensor,
    post_norm: tl.tensor,
    residual: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    scale: float,
    eps: float,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    if post_norm is not None:
        post_weight = tl.load(post_norm + columns, inside, 0.0).to(tl.float32) + OFFSET
    if norm is not None:
        weight = tl.load(norm + columns, inside, 0.0).to(tl.float32) + OFFSET
    pdl_wait(USE_PDL)
    values = tl.load(branch + offsets, inside, 0.0).to(tl.float32)
    before = tl.load(residual + offsets, inside, 0.0)
    if post_norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * post_weight
    values = before + scale * values
    tl.store(residual + offsets, values, inside)
    if norm is not None:
        tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * weight, inside)


def add_branch(
    branch: Tensor, post_norm: RMSNorm | None, scale: float, residual: Tensor, norm: RMSNorm | None, out: Tensor
) -> Normed:
    count, hidden = branch.shape
    either = post_norm or norm  # a model's norms have one eps and offset
    assert either is not None
    block = triton.next_power_of_2(hidden)
    _add_branch[(count,)](
        branch,
        post_norm and post_norm.weight,
        residual,
        norm and norm.weight,
        out,
        float(scale),
        either.eps,
        OFFSET=either.offset,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=4 if block <= 2048 else 8,
        **launch_options(out.device),
    )
    return Normed(residual if norm is None else out)


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project(x, layer, out, scratch, next_weight)
    else:
        linear(x.values, layer, out, lora_triton.add)


def project_branch(x: Tensor, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project_branch(x, layer, out, scratch, next_weight)
    else:
        linear(x, layer, out, lora_triton.add)


def project_qkv(
    x: Normed, layer: Linear, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    if fused.fits(scratch) and fused.can_fuse_rope(rope_args) and not scratch.batch_invariant:
        fused.project_rope(x, layer, qkv, rope_args, scratch, next_weight)
    else:
        project(x, layer, (qkv if rope_args.gated is None else rope_args.gated).flatten(1), scratch, next_weight)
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
def _act_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activate(gate, GELU) * up, inside)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project_gated(x, layer, out, scratch, next_weight)
        return
    linear(x.values, layer, scratch.gate_up, lora_triton.add)
    count, width = out.shape
    _act_and_mul[(count, triton.cdiv(width, 2048))](
        scratch.gate_up, out, WIDTH=width, GELU=scratch.gelu, BLOCK=2048, **launch_options(out.device)
    )


@triton.jit
def _gate_heads(
    attended: tl.tensor,
    gated: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gated + token * STRIDE + (columns // DIM + 1) * DIM + columns, inside).to(tl.float32)
    cells = attended + token * WIDTH + columns
    tl.store(cells, tl.load(cells, inside) * tl.sigmoid(gate), inside)


def gate_heads(attended: Tensor, gated: Tensor) -> None:
    count, heads, dim = attended.shape
    _gate_heads[(count, triton.cdiv(heads * dim, 1024))](
        attended, gated, WIDTH=heads * dim, STRIDE=gated.stride(0), DIM=dim, BLOCK=1024, **launch_options(gated.device)
    )


@triton.jit
def _gate_tokens(
    values: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inputs = tl.load(x + token * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)
    gate = tl.sigmoid(tl.sum(inputs * tl.load(weight + columns, columns < HIDDEN, 0.0)))
    cells = values + token * WIDTH + columns
    tl.store(cells, tl.load(cells, columns < WIDTH) * gate, columns < WIDTH)


def gate_tokens(values: Tensor, x: Tensor, weight: Tensor) -> None:
    (count, width), hidden = values.shape, x.shape[1]
    block = max(1024, triton.next_power_of_2(max(width, hidden)))
    _gate_tokens[(count,)](values, x, weight, WIDTH=width, HIDDEN=hidden, BLOCK=block, **launch_options(x.device))


@triton.jit
def _rope_and_store_kv(
    qkv: tl.tensor,
    gated: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    cache: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A lane has two cells of a head. The first PAIRS lanes rotate theirs, and the others share the rest."""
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
    if gated is not None:
        source = gated + (token * (2 * HEADS + 2 * KV_HEADS) + heads + tl.minimum(heads, HEADS)) * DIM
    low = tl.load(source + lower, inside, other=0.0).to(tl.float32)
    high = tl.load(source + upper, inside, other=0.0).to(tl.float32)

    a, b = low, high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        a, b = low * scale * low_weight, high * scale * high_weight
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    tl.store(target + lower, low, inside & is_query)
    tl.store(target + upper, high, inside & is_query)
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + ((heads - HEADS) * PAGE + slot % PAGE) * DIM
    keep = masked_if(slot >= 0, inside & (heads >= HEADS))
    tl.store(stored + lower, low, keep)
    tl.store(stored + upper, high, keep)


def rope_and_store_kv(qkv: Tensor, rope_args: RopeArgs) -> None:
    tokens, rope, norms, cache, gated, interleaved = rope_args
    count, all_heads, dim = qkv.shape
    kv_heads, page_size = cache.shape[2:4]
    q_norm, eps, offset = (None, 0.0, 0) if norms is None else norms[0]
    _rope_and_store_kv[(count, triton.cdiv(all_heads, 16))](
        qkv,
        gated,
        tokens.positions,
        tokens.slots,
        rope,
        q_norm,
        None if norms is None else norms[1].weight,
        cache,
        eps,
        OFFSET=offset,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=rope.shape[1] // 2,
        INTERLEAVED=interleaved,
        PAGE=page_size,
        PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=16,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        **launch_options(qkv.device),
    )
