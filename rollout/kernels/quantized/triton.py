"""The GEMMs of a quantised matrix that have no epilogue: unpacked in registers, or once for cuBLAS."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import torch_gemm
from rollout.kernels.formats import QuantFormat, levels_of
from rollout.kernels.gemm.mainloop_triton import gemm_tile
from rollout.kernels.gemm.unpack_triton import unpack_tile
from rollout.kernels.launch_triton import launch_options, pdl_wait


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


def gemm(
    format: QuantFormat, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    assert x.is_contiguous()
    assert out.is_contiguous()
    (m, k), n = x.shape, len(weight)
    # A tile of weights is unpacked once for each tile of tokens, so those are tall.
    block_m = 16 if m <= 16 else 64 if m <= 64 or x.itemsize == 4 else 128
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
        BLOCK_K=64,
        num_stages=3,
        **launch_options(x.device),
    )


@triton.jit
def _dequantize(
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    n: int,
    k: int,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    rows, at = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], tl.program_id(0) * BLOCK_K
    values = unpack_tile(
        weight, scales, levels, tl.minimum(rows, n - 1), at, k, BLOCK_K, GROUP, KIND, out.dtype.element_ty
    )
    columns = at + tl.arange(0, BLOCK_K)[None, :]
    pdl_wait(USE_PDL)
    tl.store(out + rows * k + columns, values, (rows < n) & (columns < k))


def dequantize_and_gemm(
    format: QuantFormat,
    room: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    accumulate: bool,
) -> None:
    """For so many tokens that it pays to unpack only once: into `room`, in as many pieces as that takes."""
    n, k = len(weight), x.shape[1]
    pieces = triton.cdiv(n, len(room) // k // 64 * 64)
    height = triton.cdiv(n, 64 * pieces) * 64
    for first in range(0, n, height):
        rows = slice(first, min(first + height, n))
        values = room[: (rows.stop - first) * k].view(-1, k)
        _dequantize[(triton.cdiv(k, 512), triton.cdiv(len(values), 16))](
            weight[rows],
            scales[rows],
            levels_of(format, x.device),
            values,
            len(values),
            k,
            GROUP=format.group,
            KIND=format.kind,
            BLOCK_N=16,
            BLOCK_K=512,
            **launch_options(x.device),
        )
        torch_gemm.gemm(x, values, None, None if bias is None else bias[rows], out[:, rows], accumulate)
