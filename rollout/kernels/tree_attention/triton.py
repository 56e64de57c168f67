"""FlashAttention-2 over a tree whose tokens are laid out depth first, forward and backward.

In that order a token's descendants follow it directly, so key j is visible to query i if j <= i < ends[j]. A program
visits only the tiles in which something is visible. Nothing is added atomically, so gradients repeat to the bit.
Tensors are contiguous [T, heads, dim]. The log-sum-exp (LSE) is in base 2.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.launch_triton import LOG2_E, NEVER, shared_memory


class Tiles(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int


def pick_tiles(head_bytes: int, shared_bytes: int) -> tuple[Tiles, Tiles, Tiles]:
    """For the output, the queries' gradient, and that of the keys and values."""
    if 768 * head_bytes < shared_bytes:
        return Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(32, 64, 4, 3)
    if 256 * head_bytes < shared_bytes:
        return Tiles(64, 32, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 32, 4, 2)
    return (Tiles(16, 16, 4, 1),) * 3


class Tree:
    """Which tiles hold something visible. One serves all the layers of a pass."""

    def __init__(self, ends: Tensor, depths: Tensor) -> None:
        """int32 [T] each: the end of a token's descendants, and its position in its samples."""
        self.ends, self.depths = ends, depths
        self._lists: dict[tuple[int, int, int | None, bool], Tensor] = {}

    def visits(self, tiles: Tiles, window: int | None, by_keys: bool) -> Tensor:
        """A line for each block of queries, or of keys, with the blocks of the other kind that it meets.

        It starts with 0, the number that it meets in full, and the number that it meets at all. They follow in order.
        """
        m, n = tiles[:2]
        if (m, n, window, by_keys) not in self._lists:
            count = len(self.ends)
            firsts, keys = (torch.arange(0, count, size, device=self.ends.device) for size in (m, n))
            firsts, (least_end, most_end) = firsts[:, None], _extremes(self.ends, n)
            some = (keys < firsts + m) & (firsts < most_end)
            full = (keys + n <= firsts) & (firsts + m <= least_end)
            if window is not None:
                (shallowest, deepest), (least, most) = _extremes(self.depths, m), _extremes(self.depths, n)
                some &= shallowest[:, None] - most < window
                full &= deepest[:, None] - least < window
            meet = (some.int() + full).T if by_keys else some.int() + full
            counts = [(meet > level).sum(1, keepdim=True) for level in (2, 1, 0)]
            order = meet.argsort(dim=1, descending=True, stable=True)
            self._lists[m, n, window, by_keys] = torch.cat([*counts, order], 1).int().contiguous()
        return self._lists[m, n, window, by_keys]


def _extremes(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The least and the most of each block."""
    return torch.cat([values, values[-1:].expand(-len(values) % size)]).view(-1, size).aminmax(dim=1)


@triton.jit
def _cells(
    tokens: tl.tensor, head: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of one head of some tokens, and which of them exist."""
    dims = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    return (tokens.to(tl.int64)[:, None] * HEADS + head) * DIM + dims, (tokens[:, None] < count) & (dims < DIM)


@triton.jit
def _load(
    x: tl.tensor, tokens: tl.tensor, head: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    cells, inside = _cells(tokens, head, count, HEADS, DIM)
    return tl.load(x + cells, inside, 0.0)


@triton.jit
def _scores(
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    depths: tl.tensor,
    count: tl.tensor,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In base 2, and the soft cap's derivative. Of `queries` and `keys`, one is a row and the other a column."""
    if CAP > 0:  # tanh(x) is 2 sigmoid(2x) - 1
        tanh = 2 * tl.sigmoid(products * (2 * SCALE / CAP)) - 1
        scores, slope = tanh * (LOG2_E * CAP), 1 - tanh * tanh
    else:
        scores, slope = products * (LOG2_E * SCALE), 1.0
    if MASKED:
        visible = (keys <= queries) & (queries < tl.load(ends + keys, keys < count, 0))
        if WINDOW is not None:
            visible &= tl.load(depths + queries, queries < count, 0) - tl.load(depths + keys, keys < count, 0) < WINDOW
        scores = tl.where(visible, scores, NEVER)
    return scores, slope


@triton.jit(do_not_specialize=["count"])
def _tree_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lses: tl.tensor,
    visits: tl.tensor,
    ends: tl.tensor,
    depths: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)  # later queries have more to do
    kv_head, queries = head // (HEADS // KV_HEADS), block * BLOCK_M + tl.arange(0, BLOCK_M)
    own = _load(q, queries, head, count, HEADS, DIM)
    cells, inside = _cells(queries, head, count, HEADS, V_DIM)
    row_max, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # as a first key, whose value is zero
        row_max, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    result = tl.zeros(cells.shape, tl.float32)
    visits += block * (3 + tl.cdiv(count, BLOCK_N))
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + MASKED), tl.load(visits + MASKED + 1)):
            keys = tl.load(visits + 3 + visit) * BLOCK_N + tl.arange(0, BLOCK_N)
            products = tl.dot(own, tl.trans(_load(k, keys, kv_head, count, KV_HEADS, DIM)), input_precision="ieee")
            scores, _ = _scores(
                products, queries[:, None], keys[None, :], ends, depths, count, WINDOW, SCALE, CAP, MASKED
            )
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            p, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            values = _load(v, keys, kv_head, count, KV_HEADS, V_DIM)
            result = tl.dot(p.to(values.dtype), values, result * alpha[:, None], input_precision="ieee")
            row_max, total = new_max, total * alpha + tl.sum(p, 1)
    total = tl.where(queries < count, total, 1.0)
    tl.store(out + cells, result / total[:, None], inside)
    tl.store(lses + head * count + queries, row_max + tl.log2(total), queries < count)


@triton.jit(do_not_specialize=["count"])
def _tree_query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    lses: tl.tensor,
    deltas: tl.tensor,
    d_q: tl.tensor,
    visits: tl.tensor,
    ends: tl.tensor,
    depths: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """It also writes `deltas`, each output's product with its gradient."""
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    kv_head, queries = head // (HEADS // KV_HEADS), block * BLOCK_M + tl.arange(0, BLOCK_M)
    own, outer = _load(q, queries, head, count, HEADS, DIM), _load(d_out, queries, head, count, HEADS, V_DIM)
    delta = tl.sum(outer.to(tl.float32) * _load(out, queries, head, count, HEADS, V_DIM), 1)
    tl.store(deltas + head * count + queries, delta, queries < count)
    lse = tl.load(lses + head * count + queries, queries < count, 0.0)
    gradient = tl.zeros(own.shape, tl.float32)
    visits += block * (3 + tl.cdiv(count, BLOCK_N))
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + MASKED), tl.load(visits + MASKED + 1)):
            keys = tl.load(visits + 3 + visit) * BLOCK_N + tl.arange(0, BLOCK_N)
            seen, values = (
                _load(k, keys, kv_head, count, KV_HEADS, DIM),
                _load(v, keys, kv_head, count, KV_HEADS, V_DIM),
            )
            products = tl.dot(own, tl.trans(seen), input_precision="ieee")
            d_p = tl.dot(outer, tl.trans(values), input_precision="ieee")
            scores, slope = _scores(
                products, queries[:, None], keys[None, :], ends, depths, count, WINDOW, SCALE, CAP, MASKED
            )
            d_scores = tl.exp2(scores - lse[:, None]) * (d_p - delta[:, None]) * slope
            gradient = tl.dot(d_scores.to(seen.dtype), seen, gradient, input_precision="ieee")
    cells, inside = _cells(queries, head, count, HEADS, DIM)
    tl.store(d_q + cells, gradient * SCALE, inside)


@triton.jit(do_not_specialize=["count"])
def _tree_kv_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    lses: tl.tensor,
    deltas: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    visits: tl.tensor,
    ends: tl.tensor,
    depths: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """For each query head apart. A prompt's keys meet every query, and so need many programs."""
    head, block = tl.program_id(0), tl.program_id(1)
    kv_head, keys = head // (HEADS // KV_HEADS), block * BLOCK_N + tl.arange(0, BLOCK_N)
    own, values = _load(k, keys, kv_head, count, KV_HEADS, DIM), _load(v, keys, kv_head, count, KV_HEADS, V_DIM)
    of_keys, of_values = tl.zeros(own.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    visits += block * (3 + tl.cdiv(count, BLOCK_M))
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + MASKED), tl.load(visits + MASKED + 1)):
            queries = tl.load(visits + 3 + visit) * BLOCK_M + tl.arange(0, BLOCK_M)
            asking, outer = _load(q, queries, head, count, HEADS, DIM), _load(d_out, queries, head, count, HEADS, V_DIM)
            lse = tl.load(lses + head * count + queries, queries < count, 0.0)
            delta = tl.load(deltas + head * count + queries, queries < count, 0.0)
            products = tl.dot(own, tl.trans(asking), input_precision="ieee")
            d_p = tl.dot(values, tl.trans(outer), input_precision="ieee")
            scores, slope = _scores(
                products, queries[None, :], keys[:, None], ends, depths, count, WINDOW, SCALE, CAP, MASKED
            )
            p = tl.exp2(scores - lse[None, :])
            of_values = tl.dot(p.to(outer.dtype), outer, of_values, input_precision="ieee")
            d_scores = p * (d_p - delta[None, :]) * slope
            of_keys = tl.dot(d_scores.to(asking.dtype), asking, of_keys, input_precision="ieee")
    cells, inside = _cells(keys, head, count, HEADS, DIM)
    tl.store(d_k + cells, of_keys * SCALE, inside)
    cells, inside = _cells(keys, head, count, HEADS, V_DIM)
    tl.store(d_v + cells, of_values, inside)


def _launch(kernel: Any, tensors: tuple[Any, ...], tree: Tree, window: int | None, score_mod: ScoreMod) -> None:
    q, k, v = tensors[:3]
    count, heads, dim = q.shape
    choices = pick_tiles(triton.next_power_of_2(max(dim, v.shape[2])) * q.itemsize, shared_memory(q.device))
    tiles = choices[(_tree_attention, _tree_query_gradient, _tree_kv_gradient).index(kernel)]
    visits = tree.visits(tiles, window, by_keys=kernel is _tree_kv_gradient)
    kernel[(heads, len(visits))](
        *tensors,
        visits,
        tree.ends,
        tree.depths,
        count,
        HEADS=heads,
        KV_HEADS=k.shape[1],
        DIM=dim,
        V_DIM=v.shape[2],
        WINDOW=window,
        SCALE=score_mod.scale or dim**-0.5,
        CAP=score_mod.cap,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
        enable_fp_fusion=True,
    )


def attend(q: Tensor, k: Tensor, v: Tensor, tree: Tree, window: int | None, score_mod: ScoreMod) -> tuple[Tensor, ...]:
    """The output, and the LSE [heads, T]."""
    count, heads, _ = q.shape
    out, lses = q.new_empty(count, heads, v.shape[2]), q.new_empty(heads, count, dtype=torch.float32)
    _launch(_tree_attention, (q, k, v, score_mod.sinks, out, lses), tree, window, score_mod)
    return out, lses


def gradients(
    saved: tuple[Tensor, ...], d_out: Tensor, tree: Tree, window: int | None, score_mod: ScoreMod
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Of q, k, v and the sinks. `saved` has the first three, and then the results of `attend`."""
    q, k, v, out, lses = saved
    deltas, d_q, d_k, d_v = map(torch.empty_like, (lses, q, q, out))
    _launch(_tree_query_gradient, (q, k, v, out, d_out, lses, deltas, d_q), tree, window, score_mod)
    _launch(_tree_kv_gradient, (q, k, v, d_out, lses, deltas, d_k, d_v), tree, window, score_mod)
    if k.shape[1] < q.shape[1]:
        d_k, d_v = (each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (d_k, d_v))
    sinks = score_mod.sinks
    if sinks is None:
        return d_q, d_k, d_v, None
    shares = (sinks.float()[:, None] * LOG2_E.value - lses).exp2()
    return d_q, d_k, d_v, -(shares * deltas).sum(1).to(sinks.dtype)
