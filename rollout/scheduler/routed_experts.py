"""Gives each sample that asked for them the experts of its tokens."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from rollout.common.step import StepPlan


class RouteCache:
    """The host's mirror of the KV cache, with each token's experts, so that a cached prefix brings its routing along.

    Steps are recorded in the order that they ran in. Prompts that want routes share pages only with each other.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._pages: NDArray[np.int16] = np.zeros((0, page_size, 0, 0), np.int16)  # [pages, page_size, layers, K]

    def record(self, plan: StepPlan, routes: NDArray[np.int16]) -> None:
        """`routes` is [tokens, layers, K]. A sample that shares a prompt's prefill takes its leader's."""
        self._store(plan, routes)
        ends, own = plan.counts.cumsum(), {}
        for entry in plan.routed.tolist():
            row, start = plan.rows[entry], int(plan.starts[entry])
            sample = plan.sample(row)
            record = own[entry] = sample.routes
            assert record is not None
            if record.count < start and sample.finish is None:  # the prefix cache had these
                pages, offsets = np.divmod(np.arange(record.count, start), self._page_size)
                record.extend(record.count, self._pages[plan.page_table[row, pages], offsets])
            record.extend(start, routes[ends[entry] - plan.counts[entry] : ends[entry]].copy())
        for row, entry in zip(plan.draw_rows[plan.decoding :], plan.draw_entries[plan.decoding :], strict=True):
            record, leader = plan.sample(row).routes, own.get(entry)
            if record is not None and leader is not None and record is not leader:
                record.follow(leader)

    def _store(self, plan: StepPlan, routes: NDArray[np.int16]) -> None:
        entries = np.repeat(np.arange(len(plan.rows)), plan.counts)
        positions = np.arange(len(entries)) + (plan.starts - plan.counts.cumsum() + plan.counts)[entries]
        wanted = np.isin(entries, plan.routed)
        indices, offsets = np.divmod(positions[wanted], self._page_size)
        pages = plan.page_table[plan.rows[entries[wanted]], indices]
        sources, targets, _ = np.array(plan.copies, np.int32).reshape(-1, 3).T
        needed = int(np.concatenate([pages, sources, targets]).max()) + 1
        if needed > len(self._pages):
            grown = np.zeros((2 * needed, self._page_size, *routes.shape[1:]), np.int16)
            grown[: len(self._pages)] = self._pages.reshape(-1, *grown.shape[1:])
            self._pages = grown
        self._pages[pages, offsets] = routes[wanted]
        self._pages[targets] = self._pages[sources]
