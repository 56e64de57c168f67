"""Conversions from and to e4m3 for any GPU, and the GEMM in FP8 arithmetic (W8A8) for those that have it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from rollout.kernels.fp8.reference import Rows
from rollout.kernels.gemm.mainloop_triton import SMALL_M
from rollout.kernels.launch_triton import INTERPRETED, launch_options, num_sms, pdl_wait, shared_memory
from rollout.kernels.operands import Linear

GROUP = 128  # of a weight's row that share a scale, and so the depth of a tile


@triton.jit
def scale_of(magnitudes: tl.tensor) -> tl.tensor:
    """[rows, 1], from `magnitude_bits` [rows, width]. A row's largest value becomes FP8's, and so loses nothing."""
    largest = tl.max(magnitudes, 1, keep_dims=True)
    return tl.maximum(largest, 0x0DA24260).to(tl.float32, bitcast=True) / 448  # at least 1e-30


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They sort as the magnitudes do, with NaN on top. A maximum of floats would hide it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to each fp32 of at most 448, ties to even."""
    if cuda_capability_geq(8, 9) and not INTERPRETED:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = magnitude_bits(x)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2^-9
        code = tl.minimum(tl.where(tl.abs(x) < 2.0**-6, subnormal, normal), 126)
        return (code | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if cuda_capability_geq(8, 9) and not INTERPRETED:
        return codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:  # the same bits in a float16 are 2^-8 times the value, subnormal or not
        bits = codes.to(tl.int32)
        return (((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(dtype)


@triton.jit
def _quantize_tokens(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + token * K + columns, columns < K, 0.0).to(tl.float32)
    scale = scale_of(magnitude_bits(values))
    tl.store(codes + token * K + columns, encode(values / scale), columns < K)
    tl.store(scales + token + tl.zeros([1, 1], tl.int32), scale)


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


def can_multiply(x: Tensor, layer: Linear) -> bool:
    """A few tokens wait for the weights whatever the arithmetic, so they are not rounded."""
    stored = layer.format is not None and (layer.format.kind, layer.format.group) == ("fp8", GROUP)
    return stored and len(x) > SMALL_M and bool(INTERPRETED or cuda_capability_geq(8, 9))


def gemm(
    room: Rows, x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    """Each token of `x` is rounded to FP8 first, into `room`."""
    assert x.is_contiguous()
    assert out.is_contiguous()
    (m, k), n, options = x.shape, len(weight), launch_options(x.device)
    block = triton.next_power_of_2(k)
    _quantize_tokens[(m,)](x, *room, K=k, BLOCK=block, num_warps=4 if block <= 4096 else 16, **options)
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
