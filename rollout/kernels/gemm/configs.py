"""The choice of a GEMM's tiles and of split-K, from sweeps over whole layers on an H100 and an H200.

A GEMM is x [M, K] times the transpose of weight [N, K]: M counts tokens, N output features and K input features.
"""

from __future__ import annotations

from math import ceil, prod
from typing import NamedTuple

SMALL_M = 16
UNPACKING_M = 64  # the most tokens for which a fused GEMM unpacks a quantised matrix
UNROUNDED_M = 8  # the same, where FP8 arithmetic is the alternative
FP8_BLOCK_K = 128  # also the group of a weight's row that shares a scale, unless the whole row does
SPLIT_TILES, SPLIT_CELLS = 1024, 1 << 21  # the room of split-K: tiles, and cells of their partial sums


class GemmConfig(NamedTuple):
    """One program's tile."""

    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    warp_split_k: int = 1  # each warp takes a slice of K, where the tile has too few rows to divide among them
    split_k: int = 1  # programs that divide K among them
    num_warps: int = 4
    unpacks: bool = False  # a quantised matrix, which TMA cannot
    late_trigger: bool = False  # the next kernel starts near the end, since it would take room from this one

    @property
    def use_tma(self) -> bool:
        """Whether the tensor memory accelerator (TMA) loads the tiles."""
        return self.block_m >= 64 and not self.unpacks

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """Tiles, and the K splits of each."""
        return ceil(m / self.block_m) * ceil(n / self.block_n), self.split_k

    def programs(self, m: int, n: int) -> int:
        return prod(self.grid(m, n))


def pick_gated_config(m: int, n: int, k: int, num_sms: int) -> GemmConfig:
    """For the gate and up projection, a layer's widest GEMM. Its tiles are small enough for two to share an SM."""
    if m > SMALL_M:
        config = GemmConfig(64, 64, 64, 6)
        if m > 64 or config.programs(m, n) > 2 * num_sms:
            config = GemmConfig(64, 128, 64, 4)
        if m > 64 and config.programs(m, n) > 2 * num_sms:
            config = GemmConfig(128, 128, 64, 3)
        return config._replace(late_trigger=k > 1024)
    config = GemmConfig(8 if m <= 8 else 16, 64, 128, 4)
    if config.programs(m, n) <= 2 * num_sms:
        return config
    if m <= 8:
        return GemmConfig(8, 16, 512, 4, warp_split_k=4, late_trigger=True)
    return config._replace(num_stages=6, late_trigger=True)


def pick_partial_config(m: int, n: int, k: int, num_sms: int) -> GemmConfig | None:
    """For a long K, with as many splits as give each SM a program. None if another kernel would not pay."""
    if k <= 2 * n or 8 < m <= SMALL_M:
        return None
    config = GemmConfig(8, 16, 256, 6, warp_split_k=4) if m <= 8 else GemmConfig(64, 64, 128, 4)
    split_k = min(num_sms // config.programs(m, n), k // config.block_k, 8)
    return config._replace(split_k=split_k) if split_k > 1 else None


def pick_gemm_config(m: int, n: int, k: int, num_sms: int, *, allow_split_k: bool) -> GemmConfig:
    """Tiles that give each SM about one program. Split-K makes up the count when M x N has too few tiles."""
    long_k = allow_split_k and k > 2 * n
    if m <= 8:
        return GemmConfig(8, 16, 256, 6 if allow_split_k else 5, warp_split_k=4)
    if m <= SMALL_M:
        narrow = GemmConfig(16, 16, 256, 4 if allow_split_k else 5, warp_split_k=4)
        if narrow.programs(m, n) <= num_sms and k <= 1024:
            return narrow
        return GemmConfig(16, 64, 128, 4, split_k=4 if long_k else 2) if allow_split_k else GemmConfig(16, 64, 128, 6)
    stages = 5 if allow_split_k or m <= 64 else 4  # with 4, a program fits beside one of `pick_partial_config`
    finest = GemmConfig(64, 64, 64, 6, split_k=4) if long_k else GemmConfig(64, 32, 128, stages)
    for config in (finest, GemmConfig(64, 64, 128, 6), GemmConfig(64, 128, 128, 4)):
        if config.programs(m, n) <= num_sms:
            return config
    return GemmConfig(64, 128, 64, 4)


def pick_unpacking_config(m: int, n: int, codes_per_byte: int, num_sms: int) -> GemmConfig:
    """For a quantised matrix. Unpacking is arithmetic, so an SM needs several programs."""
    if m <= 8 and codes_per_byte == 1:
        if ceil(n / 64) > 2 * num_sms:
            return GemmConfig(8, 64, 256, 4, unpacks=True)
        return GemmConfig(8, 16, 512, 4, warp_split_k=4, unpacks=True)
    block_m, tiles = max(8, 1 << (m - 1).bit_length()), ceil(n / 64)
    fitting = (count for count in (4, 2) if tiles <= SPLIT_TILES and tiles * count * block_m * 64 <= SPLIT_CELLS)
    split_k = next(fitting, 1)
    # With two warps Triton uses `mma`, which for 16 tokens is faster than `wgmma` from registers.
    block_k, stages, warps = (256, 3, 4) if m <= 8 else (128, 4, 2) if m <= 16 else (128, 3 if split_k == 1 else 4, 4)
    return GemmConfig(block_m, 64, block_k, stages, split_k=split_k, num_warps=warps, unpacks=True)


def pick_batch_invariant_config(m: int, n: int, k: int, num_sms: int, use_tma: bool) -> GemmConfig:
    """Without split-K, each sum runs through K in order, which gives the same bits with any tile."""
    if not use_tma:
        return GemmConfig(16 if m <= 16 else 32, 64, 64, 3)
    if m <= SMALL_M:
        block_m = 8 if m <= 8 else 16
        return GemmConfig(block_m, 16, 256, 6) if n <= 32 * num_sms else GemmConfig(block_m, 64, 128, 4)
    for config in (GemmConfig(64, 32, 128, 5), GemmConfig(64, 64, 128, 6), GemmConfig(64, 128, 128, 4)):
        if config.programs(m, n) <= num_sms:
            return config
    return pick_gated_config(m, n, k, num_sms)


def pick_fp8_config(m: int, n: int, k: int, num_sms: int, *, by_row: bool, gated: bool) -> GemmConfig:
    """For FP8 arithmetic: the smallest tile of which an SM gets one, and else two."""
    if gated:
        if m > 64 and by_row:
            return GemmConfig(128, 64, FP8_BLOCK_K, 3)
        return GemmConfig(32 if m <= 32 else 64, 64, FP8_BLOCK_K, 4)
    for config in GemmConfig(32, 64, FP8_BLOCK_K, 8), GemmConfig(64, 64, FP8_BLOCK_K, 6):
        if config.programs(m, n) <= num_sms and k > 2 * n:
            return config._replace(num_stages=6, split_k=2)
        if config.programs(m, n) <= num_sms or m <= config.block_m:
            return config
    config = GemmConfig(128, 64, FP8_BLOCK_K, 8)
    if config.programs(m, n) <= num_sms:
        return config
    if config.programs(m, n) <= 2 * num_sms or not by_row:
        return config._replace(num_stages=4)
    return GemmConfig(128, 128, FP8_BLOCK_K, 3)
