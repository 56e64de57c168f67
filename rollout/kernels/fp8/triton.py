"""Rounding to FP8 on any GPU, and the GEMM in FP8 arithmetic (W8A8) on those that have it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.formats import ROW, QuantFormat
from rollout.kernels.fp8.convert_triton import encode, magnitude_bits, scale_of
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.launch_triton import INTERPRETED, launch_options, num_sms, pdl_wait

_BLOCK_K = 128  # also the group of a weight's row that shares a scale, unless the whole row does
BAND = tl.constexpr(16)  # blocks of tokens that go through the weights together, and stay in the L2 cache


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: int,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    cells, inside = rows * K + columns[None, :], (rows < count) & (columns[None, :] < K)
    values = tl.load(x + cells, inside, 0.0).to(tl.float32)
    scale = scale_of(magnitude_bits(values))
    tl.store(codes + cells, encode(tl.div_rn(values, scale)), inside)
    tl.store(scales + rows, scale, rows < count)


def quantize_into(values: Tensor, rows: Rows) -> None:
    """From contiguous [count, width], to the start of `rows`."""
    assert all(each.is_contiguous() for each in (values, *rows))
    count, width = values.shape
    block_k = triton.next_power_of_2(width)
    block_m, warps = max(1, 2048 // block_k), 4 if block_k <= 4096 else 16
    _quantize_rows[(triton.cdiv(count, block_m),)](
        values,
        *rows,
        count,
        K=width,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        num_warps=warps,
        **launch_options(values.device),
    )


@triton.jit(do_not_specialize=["m"])
def _fp8_gemm(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight: tl.tensor_descriptor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    ACCUMULATE: tl.constexpr,
    BY_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The weights are the left operand, of whose rows a thread has two, and so two scales."""
    per_band = BAND * tl.cdiv(n, BLOCK_N)
    band, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - band, BAND)
    first_token, first_column = (band + place % height) * BLOCK_M, place // height * BLOCK_N
    tokens, columns = first_token + tl.arange(0, BLOCK_M)[None, :], first_column + tl.arange(0, BLOCK_N)[:, None]
    offs_n, steps = tl.minimum(columns, n - 1), tl.cdiv(k, BLOCK_K)
    pdl_wait(USE_PDL)
    y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(steps):
        left, right = weight.load([first_column, step * BLOCK_K]), tl.trans(x.load([first_token, step * BLOCK_K]))
        if BY_ROW:
            y = tl.dot(left, right, y)
        else:
            y += tl.dot(left, right) * tl.load(scales + offs_n * steps + step)
    if BY_ROW:
        y *= tl.load(scales + offs_n)
    y *= tl.load(x_scales + tokens, tokens < m, 0.0)
    if bias is not None:
        y += tl.load(bias + offs_n)
    cells, live = out + tokens.to(tl.int64) * n + columns, (tokens < m) & (columns < n)
    if ACCUMULATE:
        y += tl.load(cells, live)
    tl.store(cells, y, live)


def can_multiply(format: QuantFormat | None, inputs: int) -> bool:
    stored = format is not None and format.kind == "fp8" and format.group in (ROW, _BLOCK_K) and inputs % 16 == 0
    return stored and bool(INTERPRETED or cuda_capability_geq(8, 9))


def _pick_tile(m: int, n: int, by_row: bool, sms: int) -> tuple[int, int, int]:
    """Tokens, outputs and stages, from sweeps on an H200. The smallest tile of which an SM gets at most two."""
    if m <= 32 or triton.cdiv(m, 32) * triton.cdiv(n, 64) <= sms:
        return 32, 64, 8
    for block_m, block_n, stages in (64, 64, 6), (128, 64, 4):
        if m <= 64 or triton.cdiv(m, block_m) * triton.cdiv(n, block_n) <= 2 * sms:
            return block_m, block_n, stages
    return (128, 128, 3) if by_row else (128, 64, 4)


def gemm(
    room: Rows, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    """Each token of `x` is rounded to FP8 first, into `room`, which has lines up to a multiple of M_PADDING."""
    assert out.is_contiguous()
    (m, k), n, by_row = x.shape, len(weight), scales.shape[1] == 1
    quantize_into(x, room)
    block_m, block_n, stages = _pick_tile(m, n, by_row, num_sms(x.device))
    lines = triton.cdiv(m, block_m) * block_m  # TMA loads that reach past the end are slow
    _fp8_gemm[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
        TensorDescriptor(room.codes.view(torch.float8_e4m3fn), [lines, k], [k, 1], [block_m, _BLOCK_K]),
        room.scales,
        TensorDescriptor.from_tensor(weight.view(torch.float8_e4m3fn), [block_n, _BLOCK_K]),
        scales,
        bias,
        out,
        m,
        n,
        k,
        ACCUMULATE=accumulate,
        BY_ROW=by_row,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=_BLOCK_K,
        num_stages=stages,
        **launch_options(x.device),
    )
