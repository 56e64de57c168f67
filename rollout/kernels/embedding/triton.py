"""The embedding lookup, the generic path's store of keys and values, and the page copy in Triton."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import RUNNING, launch_options, masked_if, pdl_wait
from rollout.kernels.tables import RowTables, StepTokens


@triton.jit
def _embed(
    rows: tl.tensor,
    behind: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    status: tl.tensor,
    length: tl.tensor,
    ids: tl.tensor,
    pages: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    aliases: tl.tensor,
    context: int,
    row_pages: int,
    PAGE: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token).to(tl.int64)
    position = tl.load(length + row) - tl.load(behind + token)
    live = (tl.load(status + row) == RUNNING) & (position < context)
    page = tl.load(pages + row * row_pages + position // PAGE, mask=live, other=0)
    token_id = tl.load(ids + row * context + position, mask=live, other=-1).to(tl.int64)
    live = token_id >= 0
    if aliases is not None:
        token_id = tl.load(aliases + token_id, mask=live, other=0).to(tl.int64)
    tl.store(positions + token, tl.where(live, position, -1))
    tl.store(slots + token, tl.where(live, page * PAGE + position % PAGE, -1))
    columns = tl.arange(0, BLOCK)
    embedding = tl.load(weight + token_id * HIDDEN + columns, mask=masked_if(live, columns < HIDDEN), other=0.0)
    tl.store(out + token * HIDDEN + columns, embedding, mask=columns < HIDDEN)


def embed(tables: RowTables, tokens: StepTokens, weight: Tensor, out: Tensor, aliases: Tensor | None = None) -> None:
    count, hidden = out.shape
    _embed[(count,)](
        *tokens,
        tables.status,
        tables.length,
        tables.tokens,
        tables.pages,
        weight,
        out,
        aliases,
        tables.tokens.stride(0),
        tables.pages.stride(0),
        PAGE=tables.page_size,
        HIDDEN=hidden,
        BLOCK=triton.next_power_of_2(hidden),
        **launch_options(out.device),
    )


@triton.jit(do_not_specialize=["count"])
def _window_slots(
    rows: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    count: int,
    row_pages: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + tokens, tokens < count, -1)
    page = tl.load(pages + tl.load(rows + tokens, tokens < count, 0) * row_pages + position // PAGE, position >= 0, 0)
    tl.store(out + tokens, tl.where(position >= 0, page * PAGE + position % PAGE, -1), tokens < count)


def window_slots(tables: RowTables, tokens: StepTokens, out: Tensor) -> None:
    pages = tables.window_pages
    _window_slots[(triton.cdiv(len(out), 128),)](
        tokens.rows,
        tokens.positions,
        pages,
        out,
        len(out),
        pages.stride(0),
        PAGE=tables.page_size,
        BLOCK=128,
        **launch_options(out.device),
    )


@triton.jit(do_not_specialize=["q_token", "q_head", "k_token", "k_head", "v_token", "v_head"])
def _store_kv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    q_token: int,
    q_head: int,
    k_token: int,
    k_head: int,
    v_token: int,
    v_head: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The arguments that are named after an axis are its stride."""
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    kv, inside = heads - HEADS, (heads < HEADS + 2 * KV_HEADS) & (columns < DIM)
    is_key, is_value = (kv >= 0) & (kv < KV_HEADS), inside & (kv >= KV_HEADS)
    queries = tl.load(q + token * q_token + heads * q_head + columns, (kv < 0) & (columns < KEY_DIM), 0.0)
    keys = tl.load(k + token * k_token + kv * k_head + columns, is_key & (columns < KEY_DIM), 0.0)
    values = tl.load(v + token * v_token + (kv - KV_HEADS) * v_head + columns, is_value & (columns < VALUE_DIM), 0.0)
    cells = queries.to(tl.float32) + keys.to(tl.float32) + values.to(tl.float32)  # two of which are zero
    tl.store(qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + columns, cells, inside)
    slot = tl.load(slots + token)
    stored = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + (kv * PAGE + slot % PAGE) * DIM
    tl.store(stored + columns, cells, masked_if(slot >= 0, inside & (kv >= 0)))


def store_kv(q: Tensor, k: Tensor, v: Tensor, qkv: Tensor, cache: Tensor, slots: Tensor) -> None:
    q, k, v = (each if each.stride(2) == 1 else each.contiguous() for each in (q, k, v))
    count, all_heads, dim = qkv.shape
    _store_kv[(count, triton.cdiv(all_heads, 8))](
        q,
        k,
        v,
        qkv,
        cache,
        slots,
        *q.stride()[:2],
        *k.stride()[:2],
        *v.stride()[:2],
        HEADS=q.shape[1],
        KV_HEADS=k.shape[1],
        KEY_DIM=k.shape[2],
        VALUE_DIM=v.shape[2],
        DIM=dim,
        PAGE=cache.shape[3],
        PAGE_STRIDE=cache.stride(0),
        BLOCK_HEADS=8,
        BLOCK=triton.next_power_of_2(dim),
        **launch_options(qkv.device),
    )


@triton.jit
def _copy_pages(
    cache: tl.tensor,
    copies: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    copy = copies + tl.program_id(0) * 3
    source = tl.load(copy).to(tl.int64)
    target = tl.load(copy + 1).to(tl.int64)
    count = tl.minimum(tl.load(copy + 2), PAGE)
    offsets = tl.arange(0, BLOCK)
    if BLOCK < PAGE * DIM:
        offsets += tl.program_id(2) * BLOCK
    head = cache + tl.program_id(1) * (PAGE * DIM) + offsets
    filled = offsets < count * DIM
    tl.store(head + target * PAGE_STRIDE, tl.load(head + source * PAGE_STRIDE, filled), filled)


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    heads, (page, dim) = math.prod(cache.shape[1:-2]), cache.shape[-2:]
    block = min(triton.next_power_of_2(page * dim), 1 << 14)
    _copy_pages[(len(copies), heads, triton.cdiv(page * dim, block))](
        cache, copies, PAGE_STRIDE=cache.stride(0), PAGE=page, DIM=dim, BLOCK=block, enable_fp_fusion=False
    )
