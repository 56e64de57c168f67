"""Between the row tables and a step: finding its tokens, storing their keys and values, and forking a page."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.common.step import RUNNING
from rollout.kernels.tables import RowTables, StepTokens


def embed(tables: RowTables, tokens: StepTokens, weight: Tensor, out: Tensor, aliases: Tensor | None = None) -> None:
    """Fill in the tokens' positions and slots, and write their embeddings to `out` [T, hidden].

    `aliases` has each id's row of `weight`, where that is not always its own.
    """
    rows, size = tokens.rows.long(), tables.page_size
    positions = tables.length[rows] - tokens.behind
    live = (tables.status[rows] == RUNNING) & (positions < tables.tokens.shape[1])
    live &= tables.tokens[rows, positions * live] >= 0
    positions *= live
    slots = tables.pages[rows, positions // size] * size + positions % size
    tokens.positions.copy_(torch.where(live, positions, -1))
    tokens.slots.copy_(torch.where(live, slots, -1))
    ids = tables.tokens[rows, positions] * live
    torch.mul(weight[ids if aliases is None else aliases[ids]], live[:, None], out=out)


def window_slots(tables: RowTables, tokens: StepTokens, out: Tensor) -> None:
    """After `embed`: the tokens' slots in the layers with a window."""
    positions, size = tokens.positions.clamp(min=0).long(), tables.page_size
    slots = tables.window_pages[tokens.rows.long(), positions // size] * size + positions % size
    out.copy_(torch.where(tokens.positions >= 0, slots, -1))


def store_kv(q: Tensor, k: Tensor, v: Tensor, qkv: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Gather the three, each [T, its heads, at most dim], in `qkv` [T, all heads, dim], and cache the last two.

    Narrower heads are padded with zeros. A token whose slot is -1 is not cached.
    """
    (_, heads, _), (_, _, kv_heads, size, _) = q.shape, cache.shape
    for target, part in zip(qkv.zero_().split([heads, kv_heads, kv_heads], 1), (q, k, v), strict=True):
        target[..., : part.shape[2]] = part
    live = slots >= 0
    stored = slots[live].long()
    cache[stored // size, :, :, stored % size] = qkv[live, heads:].unflatten(1, (2, kv_heads))


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    """`cache` is [pages, ..., page_size, width]; a line of `copies` is (source, target, tokens)."""
    for source, target, count in copies.tolist():
        cache[target, ..., :count, :] = cache[source, ..., :count, :]
