"""Who holds each page of the KV cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rollout.common.request import Ints
from rollout.scheduler.prefix import PrefixIndex

_REMEMBERED_PROMPTS = 1 << 16


class PageStore(Protocol):
    """The memory behind the pages."""

    max_pages: int
    spare_pages: int  # cached pages that are worth growing for; beyond them, the oldest are reused

    def grow(self, pages: int) -> int:
        """Try to hold this many pages, and return how many there are now."""

    def shrink(self) -> None:
        """Give back all memory, while no step is in flight."""

    def shortage(self, pages: int) -> Exception:
        """The error for a sample that needs this many pages and cannot have them."""


class PagePool:
    """Every page is exactly one of: held by rows, cached (in the index and not held), or free."""

    def __init__(self, store: PageStore) -> None:
        self.store = store
        self.index = PrefixIndex()
        self._holders = np.zeros(0, np.int32)  # [pages]
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently held first
        self._free: list[int] = []
        self.has_evicted = False

    @property
    def size(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.available

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def reserve(self, count: int) -> bool:
        """Make sure that `count` pages can be taken, growing the pool if need be."""
        missing = count - len(self._free) - max(0, len(self._cached) - self.store.spare_pages)
        if missing > 0:
            size = self.store.grow(self.size + missing)
            self._free[:0] = range(size - 1, self.size - 1, -1)
            self._holders = np.pad(self._holders, (0, size - self.size))
        return count <= self.available

    def take(self, count: int) -> list[int]:
        while len(self._free) < count:
            page, _ = self._cached.popitem(last=False)
            self.index.drop(page)
            self.has_evicted = True
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self._holders[pages] = 1
        return pages

    def hold(self, pages: Ints, holders: int = 1) -> None:
        """Add holders to pages that are held or cached."""
        for page in pages[self._holders[pages] == 0].tolist():
            del self._cached[page]
        self._holders[pages] += holders

    def is_shared(self, pages: Ints) -> bool:
        return bool((self._holders[pages] > 1).any())

    def release(self, pages: Ints) -> None:
        self._holders[pages] -= 1
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages[self._holders[pages] == 0].tolist()):
            if page in self.index:
                self._cached[page] = None
            else:
                self._free.append(page)

    def flush(self) -> None:
        self._free.extend(self._cached)
        self._cached.clear()
        self.index.clear()

    def empty(self) -> None:
        """Forget every page, because their memory is about to go."""
        assert self.held == 0
        self.flush()
        self._holders = self._holders[:0]
        self._free.clear()

    def audit(self, held: Ints) -> None:
        """Check the books against `held`, which names each page once for every row that holds it."""
        assert np.array_equal(np.bincount(held, minlength=self.size), self._holders), "a page has leaked"
        assert sorted([*self._free, *self._cached]) == np.flatnonzero(self._holders == 0).tolist()
        assert all(page in self.index for page in self._cached)
        assert not any(page in self.index for page in self._free)


class CacheGrowth:
    """Doubles the room for cached pages whenever a prompt goes on from an earlier one that has been evicted.

    Episodes that wait for their tools thus come to keep their pages, and other work does not crowd the trainer out.
    """

    def __init__(self, pools: Sequence[PagePool]) -> None:
        self._pools = pools
        self._ends: OrderedDict[bytes, None] = OrderedDict()  # the key of each recent prompt's last full page

    def admitted(self, keys: list[bytes], cached: int, reusable: int) -> None:
        """A prompt has these keys, and found so many of its pages. Beyond the `reusable`, it has not looked."""
        crowded = [pool.store for pool in self._pools if pool.has_evicted]
        if crowded and not self._ends.keys().isdisjoint(keys[:-1][cached:reusable]):
            for store in crowded:
                store.spare_pages = min(2 * store.spare_pages, store.max_pages)
            self.forget()  # what else has been evicted by now says nothing about the new room
        if keys:
            self._ends[keys[-1]] = None
            if len(self._ends) > _REMEMBERED_PROMPTS:
                self._ends.popitem(last=False)

    def forget(self) -> None:
        self._ends.clear()
        for pool in self._pools:
            pool.has_evicted = False
