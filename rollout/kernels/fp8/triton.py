"""Rounding to FP8, on any GPU."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8.convert_triton import encode, magnitude_bits, scale_of
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.launch_triton import launch_options, pdl_wait


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: int,
    EXACT: tl.constexpr,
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
    tl.store(codes + cells, encode(tl.div_rn(values, scale) if EXACT else values * (1 / scale)), inside)
    tl.store(scales + rows, scale, rows < count)


def quantize_into(values: Tensor, rows: Rows, *, exact: bool = True) -> None:
    """From contiguous [count, width], to the start of `rows`. Unless `exact`, a near tie may round the other way."""
    assert all(each.is_contiguous() for each in (values, *rows))
    count, width = values.shape
    block_k = triton.next_power_of_2(width)
    block_m, warps = max(1, 2048 // block_k), 4 if block_k <= 4096 else 16
    _quantize_rows[(triton.cdiv(count, block_m),)](
        values,
        *rows,
        count,
        EXACT=exact,
        K=width,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        num_warps=warps,
        **launch_options(values.device),
    )
