"""Who holds the pages of the layers with a sliding window, in a model whose other layers see everything.

They have a pool and a page table of their own, whose columns stand for the same tokens as those of the main table. A
row gives back the pages behind its window, and a cached prefix is usable only while its last window is cached too.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rollout.common.request import Ints
from rollout.common.step import MAX_DECODE_STEPS, BatchLimits, WindowPlan
from rollout.scheduler.pages import PagePool, PageStore

_OVERSHOOT = 2 * MAX_DECODE_STEPS  # tokens that may have been planned beyond the end of a sample


class WindowPages:
    def __init__(self, limits: BatchLimits, store: PageStore, window: int) -> None:
        self.pool = PagePool(store)
        self._page_size = limits.page_size
        self._reach = -(-window // limits.page_size)  # the pages before its own that a token may see
        self._pages = np.repeat(-1 - np.arange(limits.rows, dtype=np.int32)[:, None], limits.row_pages, 1)
        self._first = np.zeros(limits.rows, np.int32)
        self._shared = np.zeros(limits.rows, np.int32)  # the leading pages that a row has in common with its siblings
        # Of the plan under construction.
        self._copies: list[tuple[int, int, int]] = []
        self._parted: list[int] = []

    def resumable(self, keys: Sequence[bytes]) -> int:
        """The most of these pages whose last window is cached."""
        best = run = 0
        for count, key in enumerate(keys, 1):
            run = run + 1 if self.pool.index.match([key]) else 0
            best = count if run >= min(count, self._reach) else best
        return best

    def reserve(self, keys: Sequence[bytes], fresh: int) -> bool:
        """Make sure of `fresh` pages after these. If so, `start` must follow."""
        cached = self._last_window(keys)
        self.pool.hold(cached)
        enough = self.pool.reserve(fresh)
        if not enough:
            self.pool.release(cached)
        return enough

    def start(self, row: int, keys: Sequence[bytes], fresh: int) -> None:
        held = [*self._last_window(keys), *self.pool.take(fresh)]
        end = len(keys) + fresh
        self._first[row] = end - len(held)
        self._pages[row, end - len(held) : end] = held

    def fork(self, leader: int, siblings: Ints, full: int, rest: int, fresh: int) -> None:
        """They share the leader's `full` pages, and get `fresh` ones, the first with a copy of its `rest` of tokens."""
        first = max(int(self._first[leader]), full - self._reach)
        self.pool.hold(self._pages[leader, first:full], len(siblings))
        self._pages[siblings, first:full] = self._pages[leader, first:full]
        self._first[siblings] = first
        self._shared[[leader, *siblings]] = full
        self.add_page(siblings.repeat(fresh), np.tile(np.arange(full, full + fresh, dtype=np.int32), len(siblings)))
        if rest:
            source = int(self._pages[leader, full])
            self._copies += [(source, page, rest) for page in self._pages[siblings, full].tolist()]

    def add_page(self, rows: Ints, columns: Ints) -> None:
        self._pages[rows, columns] = self.pool.take(len(rows))

    def slide(self, rows: Ints, computed: Ints) -> None:
        """Siblings keep the last window of their prompt until they are past it, so that attention reads it once.

        A row also keeps the window before the last page that it is sure to have filled, for the next turn.
        """
        first, shared = (computed - _OVERSHOOT) // self._page_size - self._reach, self._shared[rows]
        first = np.where(first < shared, np.minimum(first, shared - self._reach), first)
        moved = first > self._first[rows]
        for row, page in zip(rows[moved].tolist(), first[moved].tolist(), strict=True):
            if self.pool.is_shared(self._pages[row, self._first[row] : page]):
                self._parted.append(row)
            self._give_back(row, page)
            self._first[row] = page

    def publish(self, row: int, keys: Sequence[bytes], since: int, end: int) -> None:
        for index in range(max(since, int(self._first[row])), end):
            self.pool.index.add(keys[index], int(self._pages[row, index]))

    def vacate(self, row: int) -> None:
        self._give_back(row, self._pages.shape[1])
        self._first[row] = self._shared[row] = 0

    def finish_plan(self, decoding: Ints) -> WindowPlan:
        parted = np.intersect1d(np.array(self._parted, np.int32), decoding)
        plan = WindowPlan(self._pages, self._copies, parted)
        self._copies, self._parted = [], []
        return plan

    def audit(self) -> None:
        self.pool.audit(self._pages[self._pages >= 0])

    def _last_window(self, keys: Sequence[bytes]) -> Ints:
        return np.array(self.pool.index.match(keys[-self._reach :]), np.int32)

    def _give_back(self, row: int, end: int) -> None:
        """The latest pages are the likeliest to be wanted again, so they are the last to leave the cache."""
        held = self._pages[row, self._first[row] : end]
        self.pool.release(held[held >= 0][::-1])
        held[:] = -1 - row
