"""Finds the neighbours in a plan that hold the same leading pages, whatever made them do so."""

from __future__ import annotations

import numpy as np

from rollout.common.request import Ints


def find_runs(page_table: Ints, rows: Ints, full_pages: Ints, longest: int) -> tuple[Ints, Ints]:
    """For each row, the pages it shares with its run of neighbours; and each run's length, at its first row.

    `full_pages` counts a row's pages that no longer change. Runs have from 2 to `longest` rows.
    """
    count = len(rows)
    shared, lengths = np.zeros(count, np.int32), np.zeros(count, np.int32)
    if count < 2 or longest < 2 or not (width := int(full_pages.max())):
        return shared, lengths
    pages = page_table[rows, :width]
    equal = np.zeros((count - 1, width + 1), bool)
    np.equal(pages[1:], pages[:-1], out=equal[:, :width])
    # common[i] is what row i shares with row i - 1.
    common = np.zeros(count + 1, np.int32)
    common[1:-1] = np.minimum(equal.argmin(1), np.minimum(full_pages[1:], full_pages[:-1]))

    # Two groups under one system prompt stay apart if each shares much more within itself.
    joined = np.zeros(count, bool)
    joined[1:] = 2 * common[1:-1] > np.maximum(common[:-2], common[2:])
    index = np.arange(count)
    joined &= (index - np.maximum.accumulate(index * ~joined)) % longest > 0

    starts = np.flatnonzero(~joined)
    sizes = np.diff(starts, append=count)
    pages_of_run = np.minimum.reduceat(np.where(joined, common[:-1], width), starts) * (sizes > 1)
    lengths[starts] = sizes * (sizes > 1)
    return np.repeat(pages_of_run, sizes).astype(np.int32), lengths


def runs_in_window(page_table: Ints, rows: Ints, shared: Ints, lengths: Ints, reach: int) -> tuple[Ints, Ints]:
    """Those of the runs whose rows also all hold the same last `reach` of their shared pages in this other table."""
    columns = np.maximum(shared[:, None] - 1 - np.arange(min(reach, int(shared.max(initial=0)))), 0)
    leaders = np.maximum.accumulate(np.arange(len(rows)) * ((lengths > 0) | (shared == 0)))
    pages = page_table[rows[:, None], columns]
    kept = ~np.isin(leaders, leaders[(pages != pages[leaders]).any(1)])
    return shared * kept, lengths * kept
