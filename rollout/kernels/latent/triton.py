"""MLA's own kernels in Triton. Their tiles are fixed, so they are always batch-invariant."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.latent.reference import UpProjection
from rollout.kernels.launch_triton import launch_options, masked_if, pdl_wait
from rollout.kernels.lora.triton import RANK, lora_block_at
from rollout.kernels.operands import RMSNorm, RopeArgs


@triton.jit
def _store_latent(
    compressed: tl.tensor,
    norm: tl.tensor,
    eps: float,
    queries: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = LATENT + 2 * PAIRS
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    source = compressed + token * STRIDE
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * WIDTH

    cells = tl.arange(0, BLOCK_LATENT)
    latent = tl.load(source + cells, cells < LATENT, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * tl.load(norm + cells, cells < LATENT, 0.0)
    tl.store(stored + cells, latent, masked_if(slot >= 0, cells < LATENT))

    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    lower, upper = pairs, pairs + PAIRS
    if INTERLEAVED:
        lower, upper = 2 * pairs, 2 * pairs + 1
    angles = rope + tl.maximum(tl.load(positions + token), 0) * (2 * PAIRS) + pairs
    cos, sin = tl.load(angles, pairs < PAIRS), tl.load(angles + PAIRS, pairs < PAIRS)
    _rotate(source + LATENT, stored + LATENT, lower, upper, cos, sin, masked_if(slot >= 0, pairs < PAIRS))
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    query = queries + token * QUERY_STRIDE + heads * (KEY_DIM + 2 * PAIRS) + KEY_DIM
    target = out + (token * HEADS + heads) * WIDTH + LATENT
    _rotate(query, target, lower, upper, cos, sin, (heads < HEADS) & (pairs < PAIRS))


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
) -> None:
    low, high = tl.load(source + lower, mask), tl.load(source + upper, mask)
    tl.store(target + lower, low * cos - high * sin, mask)
    tl.store(target + upper, high * cos + low * sin, mask)


def store_latent(compressed: Tensor, norm: RMSNorm, queries: Tensor, out: Tensor, rope_args: RopeArgs) -> None:
    (count, heads, width), cache, rotary = queries.shape, rope_args.cache, rope_args.rope.shape[1]
    _store_latent[(count,)](
        compressed,
        norm.weight,
        norm.eps,
        queries,
        out,
        rope_args.tokens.positions,
        rope_args.tokens.slots,
        rope_args.rope,
        cache,
        STRIDE=compressed.stride(0),
        QUERY_STRIDE=queries.stride(0),
        HEADS=heads,
        KEY_DIM=width - rotary,
        LATENT=len(norm.weight),
        PAIRS=rotary // 2,
        INTERLEAVED=rope_args.interleaved,
        PAGE=cache.shape[3],
        PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_LATENT=triton.next_power_of_2(len(norm.weight)),
        BLOCK_PAIRS=triton.next_power_of_2(rotary // 2),
        **launch_options(out.device),
    )


@triton.jit
def _product(
    xs: tl.tensor,
    real: tl.tensor,
    ws: tl.tensor,
    inside: tl.tensor,
    K: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`xs` [M, 1] point at rows, and `ws` [1, N] at columns, whose cells are STEP apart."""
    total = tl.zeros([xs.shape[0], ws.shape[1]], tl.float32)
    for at in range(0, K, BLOCK_K):
        depth = at + tl.arange(0, BLOCK_K)
        left = tl.load(xs + depth[None, :], real & (depth[None, :] < K), 0.0)
        right = tl.load(ws + depth[:, None] * STEP, inside & (depth[:, None] < K), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["count"])
def _gemm_by_head(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: int,
    table: tl.tensor,
    rows: tl.tensor,
    adapters: tl.tensor,
    a_start: int,
    b_start: int,
    X_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """By a head's first K rows of the weight; or with VALUES, by the transpose of its last N."""
    pdl_wait(USE_PDL)
    tokens = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2)
    real, inside = tokens < count, columns < N
    xs = x + tokens * X_STRIDE + head * X_HEAD_STRIDE
    first_row = (head + 1) * HEAD_ROWS - N if VALUES else head * HEAD_ROWS
    if VALUES:
        y = _product(xs, real, weight + (first_row + columns) * K, inside, K, 1, BLOCK_K)
    else:
        y = _product(xs, real, weight + first_row * N + columns, inside, K, N, BLOCK_K)
    if table is not None:
        own = tl.load(adapters + tl.load(rows + tokens, real, 0), real, -1)
        ranks = tl.arange(0, RANK)
        every = ranks[None, :] < RANK
        for index in range(tl.load(table).to(tl.int32)):
            block, mine = lora_block_at(table, index, x), own == tl.load(table + 3 + 2 * index)
            a, b = block + a_start, block + b_start + first_row * RANK
            if VALUES:
                shrunk = _product(xs, mine, a + ranks[None, :] * K, every, K, 1, BLOCK_K)
                factor = tl.load(b + columns * RANK + ranks[:, None], inside, 0.0)
            else:
                shrunk = _product(xs, mine, b + ranks[None, :], every, K, RANK, BLOCK_K)
                factor = tl.load(a + ranks[:, None] * N + columns, inside, 0.0)
            y = tl.dot(shrunk.to(factor.dtype), factor, y, input_precision="ieee")
    tl.store(out + tokens * OUT_STRIDE + head * OUT_HEAD_STRIDE + columns, y, real & inside)


def _launch(x: Tensor, up: UpProjection, out: Tensor, *, values: bool) -> None:
    count, heads, n = out.shape
    lora: tuple[Tensor | int | None, ...] = None, None, None, 0, 0
    if up.lora_args is not None:
        lora_blocks, place, _ = up.lora_args
        lora = lora_blocks.table, lora_blocks.rows, lora_blocks.adapters, place.start, place.b_start
    _gemm_by_head[(triton.cdiv(count, 32), triton.cdiv(n, 64), heads)](
        x,
        up.weight,
        out,
        count,
        *lora,
        *x.stride()[:2],
        *out.stride()[:2],
        HEAD_ROWS=up.weight.shape[1],
        K=x.shape[2],
        N=n,
        VALUES=values,
        BLOCK_M=32,
        BLOCK_N=64,
        BLOCK_K=128 // x.itemsize,
        **launch_options(x.device),
    )


def absorb_keys(queries: Tensor, up: UpProjection, out: Tensor, batch_invariant: bool) -> None:
    _launch(queries, up, out, values=False)


def expand_values(attended: Tensor, up: UpProjection, out: Tensor, batch_invariant: bool) -> None:
    _launch(attended, up, out, values=True)
