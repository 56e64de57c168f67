"""The Triton twin of `attention`.

All work is a list of items: some consecutive tokens, and a range of one row's pages. A program takes one item and one
key head, and packs the tokens' query heads into one matrix tile. A chunk of a prompt makes items that see their whole
range. Decoding makes two kinds, on the device: siblings against the pages they share, which are thus read once, and
each token against its own. Long ranges are cut so that they fill the chip, and the parts are merged by log-sum-exp.

With FIXED, a query's result does not depend on the step that it is in. Ranges are then cut at the ends of segments,
which lie at absolute positions, in a prompt too; and the segments are merged one by one, from the first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.attention import USUAL, Scoring
from rollout.kernels.items_triton import FAR, ITEM, count_segments, list_items, segment_of, segment_start
from rollout.kernels.launch_triton import (
    LOG2_E,
    await_inputs,
    launch_options,
    masked_if,
    prefetch,
    processors,
    shared_memory,
)
from rollout.kernels.tables import RowTables, StepTokens
from rollout.memory import Region


class Tuning(NamedTuple):
    tile: int  # queries in the tile of a prompt's tokens, or of siblings
    stages: int
    warps: int
    waves: int  # programs for each processor that ranges are cut for


def _key_tile(page_size: int, head_bytes: int, room: int) -> int:
    """Keys at a time: as many as leave shared memory for two stages of keys and values, and for 32 queries."""
    fitting = (keys for keys in (64, 32) if keys <= page_size and (4 * keys + 32) * head_bytes < room)
    return next(fitting, 16)


def _tuning(count: int, group: int, dim: int, head_bytes: int, room: int, fixed: bool) -> Tuning:
    """For `count` decoding tokens, from sweeps on an H100. `room` is the shared memory of a program."""
    least = max(16, triton.next_power_of_2(group))
    if 96 * head_bytes >= room:
        return Tuning(least, 1, 4, waves=2)
    if 512 * head_bytes >= room:
        return Tuning(max(32, least), 2, 4, waves=2)
    if dim <= 64:
        return Tuning(max(64, least), 5, 4, waves=1 if count <= 8 else 2 if count <= 128 else 4)
    # Segments are short, as are most of very many items, and light programs hide each other's start.
    if count > (16 if fixed else 256):
        return Tuning(max(32, least), 3, 2, waves=4)
    return Tuning(max(64, least), 5, 4, waves=1 if count <= 64 else 2)


@triton.jit
def _merge(
    merged: tl.tensor, top: tl.tensor, total: tl.tensor, values: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in one more segment. One in which nothing is visible changes no bit."""
    new_top = tl.maximum(top, weight)
    share, shrink = tl.exp2(weight - new_top), tl.exp2(top - new_top)
    return merged * shrink[:, None] + values * share[:, None], new_top, total * shrink + share


@triton.jit
def _attend_item(
    qkv: tl.tensor, cache: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    first_token: tl.tensor, count: tl.tensor, first_page: tl.tensor, end_page: tl.tensor, window: tl.tensor,
    TILE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIXED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each query's output and log2 of its total weight; then its token, its head and whether it is real."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TURNS: tl.constexpr = PAGE // KEYS
    kv_head = tl.program_id(0) % KV_HEADS
    lines, dims, offsets = tl.arange(0, TILE), tl.arange(0, BLOCK_DIM), tl.arange(0, KEYS)
    real = lines < count * GROUP
    token, head = first_token + lines // GROUP, kv_head * GROUP + lines % GROUP
    in_dim = dims[None, :] < DIM
    cells = (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + dims[None, :]
    q = tl.load(qkv + cells, real[:, None] & in_dim, other=0.0)
    position = tl.load(positions + token, real, other=-1)
    last = tl.max(position)

    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, BLOCK_DIM], tl.float32)
    tile = cache + kv_head * (PAGE * DIM) + offsets[:, None] * DIM + dims[None, :]
    for index in range(first_page * TURNS, end_page * TURNS):
        page = tile + tl.load(pages + index // TURNS).to(tl.int64) * PAGE_STRIDE + index % TURNS * (KEYS * DIM)
        keys = index * KEYS + offsets
        written = (keys <= last)[:, None] & in_dim  # the rest may hold NaN
        k = tl.load(page, written, other=0.0)
        v = tl.load(page + KV_HEADS * PAGE * DIM, written, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP > 0:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1) * (LOG2_E * CAP)
        else:
            scores *= LOG2_E * SCALE
        # Unsigned, a key ahead of the query is further away than any window.
        distance = (position[:, None] - keys[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        if FIXED:  # in whole multiples of 2 ** -23, whose sum is the same in any order
            units = tl.sum((weights + 1).to(tl.int32, bitcast=True) - 0x3F800000, 1)
            total = total * shrink + units.to(tl.float32) * 2.0**-23
        else:
            total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
        top = new_top
    total = tl.where(total == 0, 1.0, total)  # no key was visible: the part gets the weight 2**-1e30
    return out * (1 / total)[:, None], top + tl.log2(total), token, head, real


@triton.jit
def _sunk(sinks: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The weight that a sink takes, as a multiple of 2 ** unit."""
    return tl.exp2(tl.minimum(sinks.to(tl.float32) * LOG2_E - unit, 100.0))


@triton.jit(do_not_specialize=["window"])
def _attend_prompts(
    qkv: tl.tensor, cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, items: tl.tensor, out: tl.tensor,
    sinks: tl.tensor, row_pages: int, window: int,
    TILE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIXED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for index in range(tl.program_id(0) // KV_HEADS, tl.load(items), tl.num_programs(0) // KV_HEADS):
        item = items + (1 + index) * 4
        first_token, count, row, start = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        first_page, end_page = tl.maximum(start - window + 1, 0) // PAGE, tl.cdiv(start + count, PAGE)
        segment = segment_of(first_page)
        result, weight, token, head, real = _attend_item(
            qkv, cache, pages + row * row_pages, positions, first_token, count,
            first_page, tl.minimum(segment_start(segment + 1), end_page) if FIXED else end_page, window,
            TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
        )  # fmt: skip
        if FIXED:
            total = tl.full([TILE], 1.0, tl.float32)
            for later in range(segment + 1, segment_of(end_page - 1) + 1):
                values, own, token, head, real = _attend_item(
                    qkv, cache, pages + row * row_pages, positions, first_token, count,
                    segment_start(later), tl.minimum(segment_start(later + 1), end_page), window,
                    TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
                )  # fmt: skip
                result, weight, total = _merge(result, weight, total, values, own)
            result *= (1 / total)[:, None]
        if sinks is not None:
            result /= 1 + _sunk(tl.load(sinks + head, real, 0.0), weight)[:, None]
        tl.store(out + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + dims, result, real[:, None] & (dims < DIM))


@triton.jit
def _attend_part(
    qkv: tl.tensor, cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, first_parts: tl.tensor,
    parts: tl.tensor, weights: tl.tensor, first_token: tl.tensor, count: tl.tensor,
    first_page: tl.tensor, end_page: tl.tensor, part: tl.tensor, window: tl.tensor,
    TILE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:  # fmt: skip
    lines = tl.arange(0, TILE) // (HEADS // KV_HEADS)
    part += tl.load(first_parts + first_token + lines, lines < count, other=0)
    result, weight, _, head, real = _attend_item(
        qkv, cache, pages, positions, first_token, count, first_page, end_page, window,
        TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
    )  # fmt: skip
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    tl.store(parts + (part * HEADS + head)[:, None] * DIM + dims, result, real[:, None] & (dims < DIM))
    tl.store(weights + part * HEADS + head, weight, real)


@triton.jit
def _attend_part_in_either_tile(
    qkv: tl.tensor, cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, first_parts: tl.tensor,
    parts: tl.tensor, weights: tl.tensor, first_token: tl.tensor, count: tl.tensor,
    first_page: tl.tensor, end_page: tl.tensor, part: tl.tensor, window: tl.tensor,
    SHARED_TILE: tl.constexpr, PRIVATE_TILE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:  # fmt: skip
    if count * (HEADS // KV_HEADS) <= PRIVATE_TILE:
        _attend_part(
            qkv, cache, pages, positions, first_parts, parts, weights, first_token, count, first_page, end_page, part,
            window, PRIVATE_TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
        )  # fmt: skip
    else:
        _attend_part(
            qkv, cache, pages, positions, first_parts, parts, weights, first_token, count, first_page, end_page, part,
            window, SHARED_TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
        )  # fmt: skip


@triton.jit(do_not_specialize=["window"])
def _attend_parts(
    qkv: tl.tensor, cache: tl.tensor, pages: tl.tensor, positions: tl.tensor, items: tl.tensor,
    first_parts: tl.tensor, parts: tl.tensor, weights: tl.tensor, row_pages: int, window: int,
    SHARED_TILE: tl.constexpr, PRIVATE_TILE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    FIXED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    index, listed = tl.program_id(0) // KV_HEADS, tl.load(items)
    item = items + (1 + index) * ITEM  # after the count of items
    exists = index < listed
    first_token, count, row = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    first_page, end_page, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    # The first page can be on its way while the queries are still being made.
    halves = tl.arange(0, 128)  # a lane each for keys and values
    first = cache + tl.load(item + 6).to(tl.int64) * PAGE_STRIDE
    first += (halves * KV_HEADS + tl.program_id(0) % KV_HEADS) * (PAGE * DIM)
    size = tl.load(item + 7) * (DIM * cache.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
    prefetch(first.to(tl.int64), tl.where(exists & (halves < 2), size, 0), OVERLAP)
    await_inputs(OVERLAP)
    if FIXED:  # segments can be many more than programs
        # Each turn reads its own item. Triton 3.6 loses a value that a loop carries on only as an inner loop's bound.
        for turn in range(index, listed, tl.num_programs(0) // KV_HEADS):
            own = items + (1 + turn) * ITEM
            _attend_part_in_either_tile(
                qkv, cache, pages + tl.load(own + 2) * row_pages, positions, first_parts, parts, weights,
                tl.load(own), tl.load(own + 1), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5), window,
                SHARED_TILE, PRIVATE_TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM, PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
            )  # fmt: skip
    elif exists:
        _attend_part_in_either_tile(
            qkv, cache, pages + row * row_pages, positions, first_parts, parts, weights, first_token, count,
            first_page, end_page, part, window, SHARED_TILE, PRIVATE_TILE, HEADS, KV_HEADS, DIM, BLOCK_DIM,
            PAGE, PAGE_STRIDE, KEYS, SCALE, CAP, FIXED,
        )  # fmt: skip


@triton.jit
def _merge_segments(
    parts: tl.tensor, weights: tl.tensor, first_parts: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_PARTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    first, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)
    await_inputs(OVERLAP)
    top = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    merged = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_PARTS):
        for index in tl.static_range(BLOCK_PARTS):  # spelt out, so that the loads go together
            lines, inside = (start + index) * HEADS + heads, masked_if(start + index < end, heads < HEADS)
            values = tl.load(parts + lines[:, None] * DIM + dims, inside[:, None] & (dims < DIM), other=0.0)
            merged, top, total = _merge(merged, top, total, values, tl.load(weights + lines, inside, float("-inf")))
    merged *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(out + (token * HEADS + heads[:, None]) * DIM + dims, merged, (heads[:, None] < HEADS) & (dims < DIM))


@triton.jit
def _merge_parts(
    parts: tl.tensor, weights: tl.tensor, first_parts: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_PARTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIM)
    first, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)
    await_inputs(OVERLAP)
    top = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    merged = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_PARTS):
        index = start + tl.arange(0, BLOCK_PARTS)[:, None]
        lines, inside = index * HEADS + heads[None, :], (index < end) & (heads[None, :] < HEADS)
        weight = tl.load(weights + lines, inside, other=float("-inf"))
        values = tl.load(parts + lines[:, :, None] * DIM + dims, inside[:, :, None] & (dims < DIM), other=0.0)
        new_top = tl.maximum(top, tl.max(weight, 0))
        weight, shrink = tl.exp2(weight - new_top[None, :]), tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weight, 0)
        merged = merged * shrink[:, None] + tl.sum(values * weight[:, :, None], 0)
        top = new_top
    if sinks is not None:
        total += _sunk(tl.load(sinks + heads, heads < HEADS, 0.0), top)
    merged /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + (token * HEADS + heads[:, None]) * DIM + dims, merged, (heads[:, None] < HEADS) & (dims < DIM))


class PagedAttention:
    """The kernels above and their buffers, for the layers that have one window."""

    def __init__(
        self, region: Region, tables: RowTables, heads: int, cache: Tensor, window: int | None, max_decoding: int,
        fixed: bool = False,
    ) -> None:  # fmt: skip
        """`cache` is any one layer's [pages, 2, kv_heads, page_size, dim]."""
        kv_heads, page_size, dim = cache.shape[2:]
        self._tables, self._device = tables, cache.device
        self._heads, self._kv_heads, self._dim = heads, kv_heads, dim
        self._window = FAR.value if window is None else window
        self._max_decoding, self._fixed = max_decoding, fixed
        self._group, block_dim = heads // kv_heads, max(16, triton.next_power_of_2(dim))
        self._head_bytes, self._room = block_dim * cache.itemsize, shared_memory(cache.device)
        self._shape = {
            "HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "BLOCK_DIM": block_dim,
            "PAGE": page_size, "PAGE_STRIDE": cache.stride(0),
            "KEYS": _key_tile(page_size, self._head_bytes, self._room),
        }  # fmt: skip
        counts = range(1, max_decoding + 1)
        parts = max(self._wanted(count) * self.tokens_per_tile(count) + 2 * count for count in counts)
        items = max(map(self._programs, counts))
        if fixed:
            parts = max_decoding * count_segments(tables.pages.shape[1])
        self._items = region.take((1 + max(items, parts * fixed), ITEM.value), torch.int32)
        self._first_parts = region.take((max_decoding + 1,), torch.int32)
        self._parts = region.take((parts, heads, dim), torch.float32)
        self._weights = region.take((parts, heads), torch.float32)

    def tokens_per_tile(self, count: int = 0) -> int:
        """The most siblings in an item when `count` tokens decode; by default, the most tokens of a prompt."""
        return self._tuning(count).tile // self._group

    def _tuning(self, count: int) -> Tuning:
        return _tuning(count, self._group, self._dim, self._head_bytes, self._room, self._fixed)

    def _wanted(self, count: int) -> int:
        return -(-self._tuning(count).waves * processors(self._device) // self._kv_heads)

    def _programs(self, count: int) -> int:
        if self._fixed:
            return self._wanted(count) + 4 * count
        # As many as there can be items. Each range may round up by one; a token has one, and two can share another.
        return self._wanted(count) + count + count // 2

    def list_items(self, tokens: StepTokens, shared: Tensor, siblings: Tensor) -> None:
        """Plan the decoding of `tokens`, for all layers.

        Token t shares its first `shared[t]` pages with a run of neighbours. `siblings[t]` is the length of the run at
        its first token (from 2 to `tokens_per_tile`), and 0 elsewhere. A token with a negative `shared[t]` is left out.
        """
        count, pages = len(tokens.rows), self._tables.pages
        list_items[(count,)](
            tokens.rows, tokens.positions, shared, siblings, self._items, self._first_parts, pages, pages.stride(0),
            count, self._window, self._wanted(count), PAGE=self._tables.page_size,
            BLOCK=triton.next_power_of_2(self._max_decoding), FIXED=self._fixed, **launch_options(self._device),
        )  # fmt: skip

    def decode(self, qkv: Tensor, cache: Tensor, tokens: StepTokens, out: Tensor, scoring: Scoring = USUAL) -> None:
        """Write [T, heads, dim] to `out`, for the tokens of `list_items`.

        It reads the items while the previous kernel may still run, so that must not be `list_items` itself.
        """
        count, pages = len(tokens.rows), self._tables.pages
        tuning = self._tuning(count)
        _attend_parts[(self._programs(count) * self._kv_heads,)](
            qkv, cache, pages, tokens.positions, self._items, self._first_parts, self._parts, self._weights,
            pages.stride(0), self._window, SHARED_TILE=tuning.tile,
            PRIVATE_TILE=max(16, triton.next_power_of_2(self._group)),
            num_warps=tuning.warps, num_stages=tuning.stages, **self._constants(scoring),
        )  # fmt: skip
        # Few tokens have many parts each, and many tokens have few.
        block_heads, block_parts = (
            (1, 16) if count <= 16 else (2, 4) if count <= 256 else (max(1, 512 // self._shape["BLOCK_DIM"]), 2)
        )
        merge, more = (_merge_segments, {}) if self._fixed else (_merge_parts, {"sinks": scoring.sinks})
        merge[(count, triton.cdiv(self._heads, block_heads))](
            self._parts, self._weights, self._first_parts, out, **more, HEADS=self._heads, DIM=self._dim,
            BLOCK_DIM=self._shape["BLOCK_DIM"], BLOCK_HEADS=block_heads, BLOCK_PARTS=block_parts,
            num_warps=4 if block_heads >= 8 else 1, num_stages=1,
            **launch_options(self._device, fp_fusion=not self._fixed),
        )  # fmt: skip

    def prefill(
        self, qkv: Tensor, cache: Tensor, tokens: StepTokens, items: Tensor, programs: int, out: Tensor,
        scoring: Scoring = USUAL,
    ) -> None:  # fmt: skip
        """`items` starts with their count. Each further line is (first token, tokens, row, first position).

        An item has up to `tokens_per_tile` tokens. Any number of `programs` works; one for each item is best.
        """
        tuning, pages = self._tuning(0), self._tables.pages
        _attend_prompts[(programs * self._kv_heads,)](
            qkv, cache, pages, tokens.positions, items, out, scoring.sinks, pages.stride(0), self._window,
            TILE=tuning.tile, num_warps=tuning.warps, num_stages=tuning.stages, **self._constants(scoring),
        )  # fmt: skip

    def _constants(self, scoring: Scoring) -> dict[str, Any]:
        assert not self._fixed or scoring.sinks is None
        own = {"SCALE": scoring.scale or self._dim**-0.5, "CAP": scoring.cap, "FIXED": self._fixed}
        return {**self._shape, **own, **launch_options(self._device, fp_fusion=not self._fixed)}
