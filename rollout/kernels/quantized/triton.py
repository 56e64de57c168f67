"""The GEMM of a quantised matrix for many tokens. For a few, `gemm.fused_triton` runs the same main loop."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.formats import QuantFormat, levels_of
from rollout.kernels.gemm.mainloop_triton import gemm_tile
from rollout.kernels.launch_triton import launch_options, num_sms, pdl_wait, shared_memory


@triton.jit(do_not_specialize=["m"])
def _quantized_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    ACCUMULATE: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_M
    tokens, columns = first + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_n = tl.minimum(columns, n - 1)
    pdl_wait(USE_PDL)
    x += first.to(tl.int64) * k
    y = gemm_tile(x, weight, scales, levels, offs_n, 0, k, m - first, k, BLOCK_M, BLOCK_N, BLOCK_K, 1, GROUP, KIND)
    if bias is not None:
        y += tl.load(bias + offs_n)[None, :]
    cells, live = out + tokens.to(tl.int64) * n + columns[None, :], (tokens < m) & (columns[None, :] < n)
    if ACCUMULATE:
        y += tl.load(cells, live)
    tl.store(cells, y, live)


def _pick_tile(x: Tensor, n: int) -> tuple[int, int, int]:
    """Tokens, depth and stages. A tile of weights is unpacked once for each tile of tokens, so those are tall."""
    m = len(x)
    if m <= 64 or x.itemsize == 4 or shared_memory(x.device) < 200_000:
        return 16 if m <= 16 else 64 if m <= 64 or x.itemsize == 4 else 128, 64, 3
    if triton.cdiv(m, 128) * triton.cdiv(n, 64) < 0.7 * num_sms(x.device):  # from sweeps on an H200
        return 64, 128, 4
    return (128, 128, 2) if m <= 1024 else (256, 64, 3)


def gemm(
    format: QuantFormat, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    assert x.is_contiguous()
    assert out.is_contiguous()
    (m, k), n = x.shape, len(weight)
    block_m, block_k, stages = _pick_tile(x, n)
    _quantized_gemm[(triton.cdiv(m, block_m), triton.cdiv(n, 64))](
        x,
        weight,
        scales,
        levels_of(format, x.device),
        bias,
        out,
        m,
        n,
        k,
        ACCUMULATE=accumulate,
        GROUP=format.group,
        KIND=format.kind,
        BLOCK_M=block_m,
        BLOCK_N=64,
        BLOCK_K=block_k,
        num_stages=stages,
        **launch_options(x.device),
    )
