"""The embedding lookup and the page copy in Triton."""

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
