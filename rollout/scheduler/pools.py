"""All the pools that a model's rows take from."""

from __future__ import annotations

from rollout.common.step import BatchLimits
from rollout.scheduler.pages import CacheGrowth, PagePool, PageStore
from rollout.scheduler.states import RecurrentStates
from rollout.scheduler.windows import WindowPages


class Pools:
    """The main one, and at most one more: for recurrent layers, or for those with a window if others have none."""

    def __init__(
        self,
        limits: BatchLimits,
        store: PageStore,
        state_store: PageStore | None,
        window_store: PageStore | None,
        window: int | None,
    ) -> None:
        assert state_store is None or window_store is None
        self.main = PagePool(store)
        self.states = None if state_store is None else RecurrentStates(limits, state_store)
        self.windows = None if window_store is None or window is None else WindowPages(limits, window_store, window)
        self.paged = [self.main] if self.windows is None else [self.main, self.windows.pool]
        self.all = self.paged + ([] if self.states is None else [self.states.pool])
        self.growth = CacheGrowth(self.all)

    def reserve_pages(self, count: int) -> bool:
        return all(pool.reserve(count) for pool in self.paged)

    def flush(self) -> None:
        for pool in self.all:
            pool.flush()
        self.growth.forget()

    def empty(self) -> None:
        """While no row is occupied, before the memory of pages and states goes."""
        for pool in self.all:
            pool.empty()
        self.growth.forget()
