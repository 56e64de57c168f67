"""Who holds each slot of recurrent state.

A running row has a slot, which the device advances in place. A state cannot be cut back to an earlier token, so the
prefix cache can resume only from a checkpoint: a copy that the device made as it passed the end of a page. Those are
made at the end of a prompt, where a prompt leaves the cached pages of another, and at the end of a completion.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rollout.common.request import Ints
from rollout.common.step import BatchLimits, StatePlan
from rollout.scheduler.pages import PagePool, PageStore


class RecurrentStates:
    def __init__(self, limits: BatchLimits, store: PageStore) -> None:
        self.pool = PagePool(store)  # whose index has checkpoints by the key of their last page
        self._slots = np.full((limits.rows, 1 + limits.row_pages), -1, np.int32)  # as in `StatePlan`
        self._follows_from = np.zeros(limits.rows, np.int32)  # as given to `follow`
        self._held: dict[int, list[int]] = {}  # by row
        # Checkpoints are a convenience, and must leave most slots to the rows.
        self._most_checkpoints = min(store.spare_pages, max(store.max_pages - limits.rows, store.max_pages // 4))
        # Of the plan under construction.
        self._admitted: list[int] = []
        self._restores: list[tuple[int, int]] = []
        self._forks: list[tuple[int, int]] = []
        self._borrowed: list[int] = []  # the sources of its restores, which it must not overwrite
        self._written: list[tuple[int, int, bytes]] = []  # (row, checkpoint, key)

    def resumable(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which there is a checkpoint."""
        return next((count for count in range(len(keys), 0, -1) if self.pool.index.match(keys[count - 1 : count])), 0)

    def reserve(self, keys: Sequence[bytes]) -> bool:
        """Make sure of a slot for a row that resumes after these pages."""
        source = self.pool.index.match(keys[-1:])
        self.pool.hold(np.array(source, np.int32))
        enough = self.pool.reserve(1)
        if enough:
            self._borrowed += source
        else:
            self.pool.release(np.array(source, np.int32))
        return enough

    def start(self, row: int, keys: Sequence[bytes], checkpoints: Sequence[int]) -> None:
        """After `reserve(keys)`. `checkpoints` are the numbers of pages after which the prompt is to leave one."""
        self._occupy([row])
        self._restores += [(source, int(self._slots[row, 0])) for source in self.pool.index.match(keys[-1:])]
        for pages in checkpoints:
            self._slots[row, pages] = self._take_checkpoint(row)

    def room_for(self, count: int) -> int:
        """How many of so many siblings can have a slot."""
        self.pool.reserve(count)
        return min(count, self.pool.available)

    def fork(self, leader: int, siblings: Sequence[int]) -> None:
        self._occupy(siblings)
        self._forks += [(int(self._slots[leader, 0]), int(self._slots[row, 0])) for row in siblings]

    def follow(self, row: int, pages: int) -> None:
        """Keep one checkpoint at the latest end of a page, from so many pages on."""
        self._slots[row, pages:] = self._take_checkpoint(row)
        self._follows_from[row] = pages
        self._admitted.append(row)

    def passed(self, row: int, keys: Sequence[bytes], first: int, last: int) -> None:
        """The plan takes a prompt past the ends of its pages `first` to `last`, counted from one."""
        for pages in (first + np.flatnonzero(self._slots[row, first : last + 1] >= 0)).tolist():
            self._written.append((row, int(self._slots[row, pages]), keys[pages - 1]))

    def finish_plan(self) -> StatePlan | None:
        """Only now may others find its checkpoints: a restore in the same step would come before they are written."""
        rows = np.unique(np.array(self._admitted, np.int32))
        plan = StatePlan(rows, self._slots[rows], self._restores, self._forks) if len(rows) else None
        for row, slot, key in self._written:
            self.pool.index.add(key, slot)
            self._held[row].remove(slot)
            self._borrowed.append(slot)
        for slot in self._borrowed:
            self.pool.release(np.array([slot], np.int32))
        self._admitted, self._restores, self._forks, self._borrowed, self._written = [], [], [], [], []
        return plan

    def publish(self, row: int, pages: int, key: bytes) -> None:
        """Of a row that has ended, and whose device has passed the end of so many pages, and of no more."""
        slot = int(self._slots[row, pages])
        if slot >= 0 and pages >= self._follows_from[row]:
            self.pool.index.add(key, slot)

    def vacate(self, row: int) -> None:
        self.pool.release(np.array(self._held.pop(row), np.int32))

    def audit(self) -> None:
        held: Ints = np.array([slot for slots in self._held.values() for slot in slots], np.int32)
        self.pool.audit(held)

    def _occupy(self, rows: Sequence[int]) -> None:
        for row, slot in zip(rows, self.pool.take(len(rows)), strict=True):
            self._slots[row] = -1
            self._slots[row, 0] = slot
            self._follows_from[row] = self._slots.shape[1]
            self._held[row] = [slot]
        self._admitted += rows

    def _take_checkpoint(self, row: int) -> int:
        """-1 if there is no room for one."""
        if self.pool.held - len(self._held) >= self._most_checkpoints or not self.pool.reserve(1):
            return -1
        self._held[row] += self.pool.take(1)
        return self._held[row][-1]
