"""Rounding to FP8 on any GPU, and the GEMM in FP8 arithmetic (W8A8) on those that have it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from rollout.kernels.formats import QuantFormat
from rollout.kernels.fp8.convert_triton import encode, magnitude_bits, scale_of
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.launch_triton import INTERPRETED, launch_options, num_sms, pdl_wait, shared_memory

GROUP = 128  # of a weight's row that share a scale, and so the depth of a tile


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
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_m, offs_n = tl.minimum(tokens, m - 1).to(tl.int64), tl.minimum(columns, n - 1).to(tl.int64)
    pdl_wait(USE_PDL)
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for group in range(GROUPS):
        depth = group * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(x + offs_m[:, None] * K + depth[None, :], depth[None, :] < K, 0.0)
        right = tl.load(weight + offs_n[None, :] * K + depth[:, None], depth[:, None] < K, 0.0)
        # Hopper sums FP8 products in 14 bits, so only one group's are summed there.
        y += tl.dot(left, right) * tl.load(scales + offs_n * GROUPS + group)[None, :]
    y *= tl.load(x_scales + offs_m)[:, None]
    if bias is not None:
        y += tl.load(bias + offs_n)[None, :]
    cells, live = out + offs_m[:, None] * n + columns[None, :], (tokens[:, None] < m) & (columns[None, :] < n)
    if ACCUMULATE:
        y += tl.load(cells, live)
    tl.store(cells, y, live)


def can_multiply(format: QuantFormat | None) -> bool:
    stored = format is not None and (format.kind, format.group) == ("fp8", GROUP)
    return stored and bool(INTERPRETED or cuda_capability_geq(8, 9))


def gemm(
    room: Rows, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    """Each token of `x` is rounded to FP8 first, into `room`."""
    assert out.is_contiguous()
    (m, k), n, options = x.shape, len(weight), launch_options(x.device)
    quantize_into(x, room)
    # The largest tile that leaves hardly an SM without one.
    for block_m, block_n in (128, 128), (64, 128), (64, 64), (64, 32):
        grid = triton.cdiv(m, block_m), triton.cdiv(n, block_n)
        if block_m < m + 64 and grid[0] * grid[1] >= 0.9 * num_sms(x.device):
            break
    _fp8_gemm[grid](
        room.codes.view(torch.float8_e4m3fn),
        room.scales,
        weight.view(torch.float8_e4m3fn),
        scales,
        bias,
        out,
        m,
        n,
        K=k,
        ACCUMULATE=accumulate,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=GROUP,
        num_warps=8 if block_m == 128 else 4,
        num_stages=4 if shared_memory(x.device) >= 200_000 else 3,
        **options,
    )
