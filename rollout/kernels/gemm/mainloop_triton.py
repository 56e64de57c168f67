"""The main loop of the fused GEMMs."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels import formats
from rollout.kernels.gemm.configs import GemmConfig
from rollout.kernels.gemm.unpack_triton import unpack_tile
from rollout.kernels.launch_triton import prefetch
from rollout.kernels.operands import M_PADDING

ROW = tl.constexpr(formats.ROW)


def operands(x: Tensor, weight: Tensor, config: GemmConfig, half: int, run: int) -> tuple[object, object]:
    """What `gemm_tile` takes. Rows of the weight that are `half` apart are paired, if it is not 0, in runs of `run`."""
    if not config.use_tma:
        return x, weight
    # TMA loads that reach past the end are slow, so they read the padding instead.
    shape = [triton.cdiv(len(x), M_PADDING) * M_PADDING, x.shape[1]]
    tokens = TensorDescriptor(x, shape, list(x.stride()), [config.block_m, config.block_k])
    if not half:
        return tokens, TensorDescriptor.from_tensor(weight, [config.block_n, config.block_k])
    (n, k), box = weight.shape, [config.block_n // run, run, config.block_k]
    return tokens, TensorDescriptor(weight, [n // half, half, k], [half * k, k, 1], box)


@triton.jit
def gemm_tile(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    offs_n: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARP_SPLIT_K: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK_N] over `start:end` of K. The weights are the left operand, whose tile is the tall one."""
    tokens, rows = tl.arange(0, BLOCK_M), offs_n[:, None]
    if WARP_SPLIT_K == 1:
        across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
        offs_n, tokens = offs_n[:, None], tokens[None, :]
        total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    else:
        slices = tl.arange(0, WARP_SPLIT_K) * (BLOCK_K // WARP_SPLIT_K)
        columns = tl.arange(0, BLOCK_K // WARP_SPLIT_K)
        across, down = slices[:, None, None] + columns[None, None, :], slices[:, None, None] + columns[None, :, None]
        offs_n, tokens = offs_n[None, :, None], tokens[None, None, :]
        total = tl.zeros([WARP_SPLIT_K, BLOCK_N, BLOCK_M], tl.float32)
    for at in range(start, end, BLOCK_K):
        if scales is None:
            left = tl.load(weight + offs_n * k + at + across, at + across < k, 0.0, eviction_policy="evict_first")
        else:
            left = unpack_tile(
                weight, None if GROUP == ROW else scales, levels, rows, at, k, BLOCK_K, GROUP, KIND, x.dtype.element_ty
            )
            if WARP_SPLIT_K > 1:
                left = tl.permute(tl.reshape(left, [BLOCK_N, WARP_SPLIT_K, BLOCK_K // WARP_SPLIT_K]), 1, 0, 2)
        right = tl.load(x + tokens * k + at + down, (at + down < k) & (tokens < m), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if WARP_SPLIT_K > 1:
        total = tl.sum(total, 0)
    if GROUP == ROW:
        total *= tl.load(scales + rows)
    return tl.trans(total)


@triton.jit
def gemm_tile_tma(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    block: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The same for one block of many tokens. Paired rows come out side by side."""
    total, pair = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tile * (BLOCK_N // 2)
    for at in range(start, end, BLOCK_K):
        if HALF:
            right = tl.reshape(weight.load([pair // HALF * 2, pair % HALF, at]), [BLOCK_N, BLOCK_K])
        else:
            right = weight.load([tile * BLOCK_N, at])
        total = tl.dot(x.load([block * BLOCK_M, at]), tl.trans(right), total)
    if HALF:
        total = tl.permute(tl.reshape(total, [BLOCK_M, BLOCK_N // (2 * RUN), 2, RUN]), 0, 1, 3, 2)
    return tl.reshape(total, [BLOCK_M, BLOCK_N])


@triton.jit
def prefetch_next_weight(weight: tl.tensor, first: tl.tensor, count: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Start `count` bytes of a later GEMM's weights on their way, from byte `first`. Each program makes one request."""
    if USE_PDL:
        size = count // (128 * tl.num_programs(0) * tl.num_programs(1)) * 128
        first += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * size
        prefetch(weight.to(tl.int64) + first, tl.where(tl.arange(0, 128) == 32, size, 0), USE_PDL)
