"""An fp32 GEMM on tensor cores. Each operand is the sum of two bf16 numbers, and three of the four products are kept.

That leaves 16 bits of each product, against bf16's 8. Without tensor cores, an fp32 head takes as long as the layers.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import shared_memory

LEAST_M = 33  # fewer tokens wait for the weights whatever the arithmetic


@triton.jit(do_not_specialize=["m"])
def _bf16x3_gemm(
    high: tl.tensor,
    low: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    m: int,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The weights are the left operand, which may come from registers, where they are split."""
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    offs_m, offs_n = tl.minimum(tokens, m - 1), tl.minimum(columns, N - 1).to(tl.int64)
    y = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for at in range(0, K, BLOCK_K):
        depth = at + tl.arange(0, BLOCK_K)
        whole = tl.load(weight + offs_n * K + depth[None, :], depth[None, :] < K, 0.0)
        x_high = tl.load(high + offs_m * K + depth[:, None], depth[:, None] < K, 0.0)
        x_low = tl.load(low + offs_m * K + depth[:, None], depth[:, None] < K, 0.0)
        w_high = whole.to(x_high.dtype)
        y = tl.dot((whole - w_high.to(tl.float32)).to(x_high.dtype), x_high, y)
        y = tl.dot(w_high, x_low, y)
        y = tl.dot(w_high, x_high, y)
    tl.store(out + tokens.to(tl.int64) * N + columns, y, (tokens < m) & (columns < N))


def gemm(x: Tensor, weight: Tensor, out: Tensor, halves: Tensor) -> None:
    """out = x @ weight.T. `halves` is room for [2, *x.shape] or more tokens."""
    assert out.is_contiguous()
    (m, k), n = x.shape, len(weight)
    high, low = halves[:, :m]
    torch.sub(x, high.copy_(x), out=low)
    block_m = 64 if m <= 64 else 128
    _bf16x3_gemm[(triton.cdiv(m, block_m), triton.cdiv(n, 128))](
        high,
        low,
        weight,
        out,
        m,
        N=n,
        K=k,
        BLOCK_M=block_m,
        BLOCK_N=128,
        BLOCK_K=64 if shared_memory(x.device) >= 200_000 else 32,
        num_warps=8,
        num_stages=3,
        enable_fp_fusion=False,
    )
