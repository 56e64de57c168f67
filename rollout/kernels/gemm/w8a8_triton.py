"""The GEMM in FP8 arithmetic (W8A8), for many tokens, on the GPUs that have it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.formats import ROW, QuantFormat
from rollout.kernels.fp8.triton import quantize_into
from rollout.kernels.gemm.configs import FP8_BLOCK_K, pick_fp8_config
from rollout.kernels.gemm.fused_triton import activate, reduce_split_k
from rollout.kernels.launch_triton import INTERPRETED, launch_options, num_sms, pdl_wait, shared_memory
from rollout.kernels.operands import Linear, Normed, Scratch

BLOCK_K = tl.constexpr(FP8_BLOCK_K)
BAND = tl.constexpr(16)  # blocks of tokens that go through the weights together, and stay in the L2 cache


@triton.jit
def _load(
    matrix: tl.tensor, first: tl.tensor, rows: tl.tensor, step: tl.tensor, k: tl.tensor, USE_TMA: tl.constexpr
) -> tl.tensor:
    """`rows` [count, 1] start at `first`. Without TMA, Triton would read a descriptor's tile byte by byte."""
    if USE_TMA:
        return matrix.load([first, step * BLOCK_K])
    else:
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        return tl.load(matrix + rows.to(tl.int64) * k + columns, columns < k, 0.0)


@triton.jit
def _multiply(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    BY_ROW: tl.constexpr,
) -> tl.tensor:
    if BY_ROW:
        return tl.dot(left, right, total)
    else:
        return total + tl.dot(left, right) * tl.load(scales + rows * steps + step)


@triton.jit
def _finish(
    total: tl.tensor, by_token: tl.tensor, scales: tl.tensor, bias: tl.tensor, rows: tl.tensor, BY_ROW: tl.constexpr
) -> tl.tensor:
    if BY_ROW:
        total *= tl.load(scales + rows)
    total *= by_token
    if bias is not None:
        total += tl.load(bias + rows)
    return total


@triton.jit(do_not_specialize=["m"])
def _fp8_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    partial: tl.tensor,
    arrivals: tl.tensor,
    ACCUMULATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BY_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The weights are the left operand, of whose rows a thread has two, and so two scales.

    With an ACTIVATION, they have `n` rows of gates and then as many to be gated.
    """
    per_band = BAND * tl.cdiv(n, BLOCK_N)
    band, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - band, BAND)
    first_token, first_column = (band + place % height) * BLOCK_M, place // height * BLOCK_N
    tokens, columns = first_token + tl.arange(0, BLOCK_M)[None, :], first_column + tl.arange(0, BLOCK_N)[:, None]
    rows, steps = tl.minimum(columns, n - 1), tl.cdiv(k, BLOCK_K)
    span = tl.cdiv(steps, SPLIT_K)
    pdl_wait(USE_PDL)
    by_token = tl.load(x_scales + tokens, tokens < m, 0.0)
    y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = y
    for step in range(tl.program_id(1) * span, tl.minimum((tl.program_id(1) + 1) * span, steps)):
        right = tl.trans(_load(x, first_token, first_token + tl.arange(0, BLOCK_M)[:, None], step, k, USE_TMA))
        left = _load(weight, first_column, rows, step, k, USE_TMA)
        y = _multiply(y, left, right, scales, rows, step, steps, BY_ROW)
        if ACTIVATION is not None:
            left = _load(weight, n + first_column, n + rows, step, k, USE_TMA)
            up = _multiply(up, left, right, scales, n + rows, step, steps, BY_ROW)
    last = True
    if SPLIT_K > 1:
        last, y = reduce_split_k(y, partial, arrivals, columns < n, BLOCK_N, BLOCK_M, SPLIT_K)
    if last:
        y = _finish(y, by_token, scales, bias, rows, BY_ROW)
        cells, live = out + tokens.to(tl.int64) * n + columns, (tokens < m) & (columns < n)
        if ACTIVATION is not None:
            y = activate(y, ACTIVATION) * _finish(up, by_token, scales, bias, n + rows, BY_ROW)
        if ACCUMULATE:
            y += tl.load(cells, live)
        tl.store(cells, y, live)


def _has_tma() -> bool:
    return bool(INTERPRETED or cuda_capability_geq(9, 0))


def can_multiply(format: QuantFormat | None, inputs: int) -> bool:
    stored = format is not None and format.kind == "fp8" and format.group in (ROW, FP8_BLOCK_K) and inputs % 16 == 0
    return stored and bool(INTERPRETED or cuda_capability_geq(8, 9))


def gemm(
    x: Normed, layer: Linear, out: Tensor, scratch: Scratch, *, accumulate: bool = False, gated: bool = False
) -> None:
    """Without adapters. `x` is rounded into `scratch.fp8_inputs`, which has lines up to a multiple of M_PADDING."""
    assert out.is_contiguous()
    assert scratch.fp8_inputs is not None
    assert layer.scales is not None
    if not x.rounded:
        quantize_into(x.values, scratch.fp8_inputs, exact=False)
    (m, n), k, by_row = out.shape, layer.weight.shape[1], layer.scales.shape[1] == 1
    codes, weight = (each.view(torch.float8_e4m3fn) for each in (scratch.fp8_inputs.codes, layer.weight))
    config = pick_fp8_config(m, n, k, num_sms(out.device), by_row=by_row, gated=gated)
    stage_bytes = (config.block_m + config.block_n * (1 + gated)) * config.block_k
    lines = triton.cdiv(m, config.block_m) * config.block_m  # TMA loads that reach past the end are slow
    _fp8_gemm[config.grid(m, n)](
        TensorDescriptor(codes, [lines, k], [k, 1], [config.block_m, config.block_k]) if _has_tma() else codes,
        scratch.fp8_inputs.scales,
        TensorDescriptor.from_tensor(weight, [config.block_n, config.block_k]) if _has_tma() else weight,
        layer.scales,
        layer.bias,
        out,
        m,
        n,
        k,
        scratch.partial,
        scratch.arrivals,
        ACCUMULATE=accumulate,
        ACTIVATION=scratch.activation if gated else None,
        BY_ROW=by_row,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        SPLIT_K=config.split_k,
        USE_TMA=_has_tma(),
        num_stages=min(config.num_stages, shared_memory(out.device) // stage_bytes),
        **launch_options(out.device),
    )
