"""The layers in Triton. GEMMs with few tokens go to `gemm.fused_triton`; the others stay with cuBLAS."""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8.convert_triton import encode, magnitude_bits, scale_of
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.gemm import bf16x3_triton
from rollout.kernels.gemm import fused_triton as fused
from rollout.kernels.gemm import w8a8_triton as w8a8
from rollout.kernels.gemm.configs import UNPACKING_M, UNROUNDED_M
from rollout.kernels.gemm.fused_triton import activate, scratch_size
from rollout.kernels.launch_triton import launch_options, leave_room, pdl_trigger, pdl_wait
from rollout.kernels.layers import reference as layers
from rollout.kernels.layers.rope_triton import rope_and_store_kv
from rollout.kernels.lora import triton as lora_triton
from rollout.kernels.operands import Activation, Linear, Normed, RMSNorm, RopeArgs, Scratch
from rollout.kernels.quantized.triton import dequantize_and_gemm

__all__ = [
    "activate_rows",
    "add",
    "add_and_norm",
    "add_branch",
    "gate_heads",
    "gate_tokens",
    "gated_group_norm",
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
    codes: tl.tensor,
    scales: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * STRIDE + columns
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if OFFSET:
        scale += OFFSET
    pdl_wait(USE_PDL)
    values = tl.load(x + offsets, inside, other=0.0).to(tl.float32)
    if OUT_STRIDE != STRIDE:
        offsets = tl.program_id(0).to(tl.int64) * OUT_STRIDE + columns
    values = values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * scale
    tl.store(out + offsets, values, inside)
    if codes is not None:
        step = scale_of(magnitude_bits(values))
        tl.store(codes + offsets, encode(values * (1 / step)), inside)
        tl.store(scales + tl.program_id(0) + tl.arange(0, 1), step)


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor, rounded: Rows | None = None) -> Normed:
    """It can leave the result `rounded` to FP8 as well, if `out` is contiguous."""
    count, hidden = x.shape
    kernel = _rms_norm[(count,)](
        x,
        norm.weight,
        out,
        *(rounded or (None, None)),
        norm.eps,
        OFFSET=norm.offset,
        STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        HIDDEN=hidden,
        BLOCK=triton.next_power_of_2(hidden),
        **launch_options(x.device),
    )
    leave_room(kernel)
    return Normed(out, rounded=rounded is not None)


@triton.jit
def _add_branch(
    branch: tl.tensor,
    post_norm: tl.tensor,
    residual: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    scale: float,
    eps: float,
    SPLIT_K: tl.constexpr,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    if post_norm is not None:
        post_weight = tl.load(post_norm + columns, inside, 0.0).to(tl.float32) + OFFSET
    if norm is not None:
        weight = tl.load(norm + columns, inside, 0.0).to(tl.float32) + OFFSET
    pdl_wait(USE_PDL)
    values = tl.load(branch + offsets, inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLIT_K):
        values += tl.load(branch + split * HIDDEN * tl.num_programs(0) + offsets, inside, 0.0)
    before = tl.load(residual + offsets, inside, 0.0)
    if post_norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * post_weight
    values = before + scale * values
    if gain is not None:
        values *= tl.load(gain)
    tl.store(residual + offsets, values, inside)
    if norm is not None:
        tl.store(out + offsets, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + eps) * weight, inside)


def add_branch(
    branch: Tensor,
    post_norm: RMSNorm | None,
    scale: float,
    residual: Tensor,
    norm: RMSNorm | None,
    out: Tensor,
    gain: Tensor | None = None,
) -> Normed:
    """`branch` is [T, hidden], or a stack of those to be added up."""
    (count, hidden), split_k = residual.shape, len(branch) if branch.dim() == 3 else 1
    either = post_norm or norm  # where there are both, they have one eps and offset
    assert either is not None
    block = triton.next_power_of_2(hidden)
    kernel = _add_branch[(count,)](
        branch,
        post_norm and post_norm.weight,
        residual,
        norm and norm.weight,
        out,
        gain,
        float(scale),
        either.eps,
        SPLIT_K=split_k,
        OFFSET=either.offset,
        HIDDEN=hidden,
        BLOCK=block,
        num_warps=16 if split_k > 1 else 4 if block <= 2048 else 8,
        **launch_options(out.device),
    )
    leave_room(kernel)
    return Normed(residual if norm is None else out)


def _in_fp8(x: Tensor, layer: Linear, scratch: Scratch) -> bool:
    """Whether the GEMM is to be in FP8 arithmetic. A few tokens wait for the weights whatever the arithmetic."""
    return scratch.fp8_inputs is not None and len(x) > UNROUNDED_M and w8a8.can_multiply(layer.format, x.shape[1])


def _linear(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, *, accumulate: bool = False) -> None:
    if _in_fp8(x.values, layer, scratch):
        w8a8.gemm(x, layer, out, scratch, accumulate=accumulate)
        if layer.lora_args is not None:
            lora_triton.add(x.values, layer.lora_args, out)
        return
    # Unpacking once costs memory traffic, of which smaller GPUs have less to spare.
    many = len(out) > (UNPACKING_M if fused.is_tuned_for(out) else 512)
    if layer.format is not None and scratch.dequantized is not None and many:
        layer = layer._replace(gemm=partial(dequantize_and_gemm, layer.format, scratch.dequantized))
    layers.linear(x.values, layer, out, lora_triton.add, accumulate=accumulate)


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project(x, layer, out, scratch, next_weight)
    else:
        _linear(x, layer, out, scratch)


def project_branch(x: Tensor, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project_branch(x, layer, out, scratch, next_weight)
    else:
        _linear(Normed(x), layer, out, scratch)


def project_qkv(
    x: Normed, layer: Linear, qkv: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    if fused.fits(scratch) and fused.can_fuse_rope(rope_args) and not scratch.batch_invariant:
        fused.project_rope(x, layer, qkv, rope_args, scratch, next_weight)
    else:
        project(
            x, layer, (qkv if rope_args.projected is None else rope_args.projected).flatten(1), scratch, next_weight
        )
        rope_and_store_kv(qkv, rope_args)


def head(x: Tensor, weight: Tensor, out: Tensor, scratch: Scratch) -> None:
    if scratch.batch_invariant or (len(x) <= 4 and fused.fits(scratch) and weight.numel() < 1 << 31):
        fused.project(Normed(x), Linear(weight, None), out, scratch, next_weight=weight[:0])
    elif scratch.head_halves is not None and len(x) >= bf16x3_triton.LEAST_M:
        bf16x3_triton.gemm(x, weight, out, scratch.head_halves)
    else:
        layers.head(x, weight, out, scratch)


def add_and_norm(
    x: Tensor, layer: Linear, residual: Tensor, norm: RMSNorm, scratch: Scratch, next_weight: Tensor
) -> Normed:
    if fused.fits(scratch) and not scratch.batch_invariant:
        partial_sums = fused.partial_sums(x, layer, scratch, next_weight)
        if partial_sums is not None:
            return add_branch(partial_sums, None, 1.0, residual, norm, scratch.normed)
        return fused.add_and_norm(x, layer, residual, norm, scratch, next_weight)
    add(x, layer, residual, scratch, next_weight)
    rounds = not fused.fits(scratch) and _in_fp8(x, layer, scratch)  # as the next GEMM then most likely is
    return rms_norm(residual, norm, scratch.normed, scratch.fp8_inputs if rounds else None)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.add(x, layer, residual, scratch, next_weight)
    else:
        _linear(Normed(x), layer, residual, scratch, accumulate=True)


@triton.jit
def _act_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * (2 * WIDTH) + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * (2 * WIDTH) + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activate(gate, ACTIVATION) * up, inside)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    if fused.fits(scratch):
        fused.project_gated(x, layer, out, scratch, next_weight)
        return
    if layer.lora_args is None and _in_fp8(x.values, layer, scratch):
        w8a8.gemm(x, layer, out, scratch, gated=True)
        return
    _linear(x, layer, scratch.gate_up, scratch)
    count, width = out.shape
    _act_and_mul[(count, triton.cdiv(width, 2048))](
        scratch.gate_up, out, WIDTH=width, ACTIVATION=scratch.activation, BLOCK=2048, **launch_options(out.device)
    )


@triton.jit
def _activate_rows(
    values: tl.tensor,
    factors: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = values + token * WIDTH + columns, columns < WIDTH
    result = activate(tl.load(cells, inside).to(tl.float32), ACTIVATION) * scale
    if factors is not None:
        result *= tl.load(factors + token * FACTOR_STRIDE + columns, inside)
    tl.store(cells, result, inside)


def activate_rows(values: Tensor, activation: Activation, factors: Tensor | None = None, scale: float = 1.0) -> None:
    count, width = values.shape
    _activate_rows[(count, triton.cdiv(width, 1024))](
        values,
        factors,
        float(scale),
        WIDTH=width,
        FACTOR_STRIDE=0 if factors is None else factors.stride(0),
        ACTIVATION=activation,
        BLOCK=1024,
        **launch_options(values.device),
    )


@triton.jit
def _gated_group_norm(
    values: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, BLOCK)
    gate = tl.load(gates + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    x = tl.load(values + token * WIDTH + columns, inside, 0.0) * activate(gate, "silu")
    x *= tl.rsqrt(tl.sum(x * x) / GROUP + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(values + token * WIDTH + columns, x, inside)


def gated_group_norm(values: Tensor, gates: Tensor, norm: RMSNorm, groups: int) -> None:
    count, width = values.shape
    _gated_group_norm[(count, groups)](
        values,
        gates,
        norm.weight,
        norm.eps,
        WIDTH=width,
        GROUP=width // groups,
        GATE_STRIDE=gates.stride(0),
        BLOCK=triton.next_power_of_2(width // groups),
        **launch_options(values.device),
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
