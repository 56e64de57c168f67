"""Between the row tables and a step: finding its tokens, and forking a page."""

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


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    """`cache` is [pages, ..., page_size, width]; a line of `copies` is (source, target, tokens)."""
    for source, target, count in copies.tolist():
        cache[target, ..., :count, :] = cache[source, ..., :count, :]
