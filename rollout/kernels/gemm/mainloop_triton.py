"""The main loop of the fused GEMMs, and the choice of their tiles and of split-K.

A GEMM is x [M, K] times the transpose of weight [N, K]: M counts tokens, N output features and K input features.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels import formats
from rollout.kernels.gemm.unpack_triton import unpack_tile
from rollout.kernels.launch_triton import prefetch
from rollout.kernels.operands import M_PADDING

ROW = tl.constexpr(formats.ROW)
SMALL_M = 16
UNPACKING_M = 64  # the most tokens for which a fused GEMM unpacks a quantised matrix
UNROUNDED_M = 8  # the same, where FP8 arithmetic is the alternative
SPLIT_TILES, SPLIT_CELLS = 1024, 1 << 21  # the room of split-K: tiles, and cells of their partial sums
PREFETCH_BYTES = tl.constexpr(8192)  # of one request


class GemmConfig(NamedTuple):
    """One program's tile. The choices below come from sweeps over whole layers on an H100."""

    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    warp_split_k: int = 1  # each warp takes a slice of K, where the tile has too few rows to divide among them
    split_k: int = 1  # programs that divide K among them; the last to finish adds up
    num_warps: int = 4
    unpacks: bool = False  # a quantised matrix, which TMA cannot

    @property
    def use_tma(self) -> bool:
        """Whether the tensor memory accelerator (TMA) loads the tiles."""
        return self.block_m >= 64 and not self.unpacks

    def programs(self, m: int, n: int) -> int:
        return int(triton.cdiv(m, self.block_m) * triton.cdiv(n, self.block_n) * self.split_k)


def pick_gated_config(m: int, n: int, num_sms: int) -> GemmConfig:
    """For the gate and up projection, a layer's widest GEMM. Its tiles are small enough for two to share an SM."""
    if m > SMALL_M:
        config = GemmConfig(64, 128, 64, 4)
        if m <= 64 or config.programs(m, n) <= 2 * num_sms:
            return config
        return GemmConfig(128, 128, 64, 3)
    config = GemmConfig(8 if m <= 8 else 16, 64, 128, 4)
    if config.programs(m, n) <= 2 * num_sms:
        return config
    if m <= 8:
        return GemmConfig(8, 16, 512, 4, warp_split_k=4)
    return config._replace(num_stages=6)


def pick_gemm_config(m: int, n: int, k: int, num_sms: int, *, allow_split_k: bool) -> GemmConfig:
    """Tiles that give each SM about one program. Split-K makes up the count when M x N has too few tiles."""
    long_k = allow_split_k and k > 2 * n
    if m <= 8:
        return GemmConfig(8, 16, 256, 6, warp_split_k=4)
    if m <= SMALL_M:
        if allow_split_k:
            return GemmConfig(16, 64, 128, 4, split_k=4 if long_k else 2)
        return GemmConfig(16, 64, 128, 6)
    finest = GemmConfig(64, 64, 64, 6, split_k=4) if long_k else GemmConfig(64, 32, 128, 5)
    for config in (finest, GemmConfig(64, 64, 128, 6), GemmConfig(64, 128, 128, 4)):
        if config.programs(m, n) <= num_sms:
            return config
    return GemmConfig(64, 128, 64, 4)


def pick_unpacking_config(m: int, n: int, codes_per_byte: int, num_sms: int) -> GemmConfig:
    """For a quantised matrix, from sweeps on an H200. Unpacking is arithmetic, so an SM needs several programs."""
    if m <= 8 and codes_per_byte == 1:
        if triton.cdiv(n, 64) > 2 * num_sms:
            return GemmConfig(8, 64, 256, 4, unpacks=True)
        return GemmConfig(8, 16, 512, 4, warp_split_k=4, unpacks=True)
    block_m, tiles = max(8, triton.next_power_of_2(m)), triton.cdiv(n, 64)
    fitting = (count for count in (4, 2) if tiles <= SPLIT_TILES and tiles * count * block_m * 64 <= SPLIT_CELLS)
    split_k = next(fitting, 1)
    # With two warps Triton uses `mma`, which for 16 tokens is faster than `wgmma` from registers.
    block_k, stages, warps = (256, 3, 4) if m <= 8 else (128, 4, 2) if m <= 16 else (128, 3 if split_k == 1 else 4, 4)
    return GemmConfig(block_m, 64, block_k, stages, split_k=split_k, num_warps=warps, unpacks=True)


def pick_batch_invariant_config(m: int, n: int, num_sms: int, use_tma: bool) -> GemmConfig:
    """Without split-K, each sum runs through K in order, which gives the same bits with any tile."""
    if not use_tma:
        return GemmConfig(16 if m <= 16 else 32, 64, 64, 3)
    if m <= SMALL_M:
        block_m = 8 if m <= 8 else 16
        return GemmConfig(block_m, 16, 256, 6) if n <= 32 * num_sms else GemmConfig(block_m, 64, 128, 4)
    for config in (GemmConfig(64, 32, 128, 5), GemmConfig(64, 64, 128, 6), GemmConfig(64, 128, 128, 4)):
        if config.programs(m, n) <= num_sms:
            return config
    return pick_gated_config(m, n, num_sms)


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
def prefetch_next_weight(weight: tl.tensor, first: tl.tensor, end: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Start pieces `first:end` of a later GEMM's weights on their way. All programs share the work."""
    if USE_PDL:
        piece = tl.arange(0, 128) * tl.num_programs(0) + tl.program_id(0)
        piece = first + piece * tl.num_programs(1) + tl.program_id(1)
        prefetch(
            weight.to(tl.int64) + piece.to(tl.int64) * PREFETCH_BYTES, tl.where(piece < end, PREFETCH_BYTES, 0), USE_PDL
        )
