"""The KV cache's memory. Pages are outermost, so the cache grows by mapping more memory at its end."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rollout.errors import OutOfMemoryError
from rollout.layers.cache_spec import CacheSpec
from rollout.layers.ranks import Ranks
from rollout.memory import gib, new_region
from rollout.models.parameters import Weights

_LEAST_GROWTH, _MOST_GROWTH = 1 << 24, 1 << 30
_HEADROOM = 1 << 30  # left to torch, for the temporaries of details and scores


class KVCache:
    """A page has a block for each layer. Under tensor parallelism, it has the pages that every rank has."""

    name = "the KV cache"

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        ranks: Ranks,
        *,
        max_tokens: int | None,
        fraction: float | None,
        weight_bytes: int,
        hosted: bool,
        share: float = 1.0,
    ) -> None:
        """If `hosted`, transformers' modules run too, whose temporaries all come from torch.

        It may take this `share` of the memory that `fraction` allows.
        """
        self._headroom = _HEADROOM * (4 if hosted and device.type == "cuda" else 1)
        self.region = region = new_region(device, self.name)
        self.page_size = page_size
        self._ranks = ranks
        self._worker_pages: list[int] = []
        self.neighbour: KVCache | None = None  # with which it has one budget
        # Layers of one shape and dtype lie side by side, so one kernel forks a page for all of them.
        kinds = [(spec.page_shape(page_size), spec.dtype or dtype) for spec in specs]
        counts = Counter(kinds)
        # The torch kernels index the cache in units of a head, so every block starts at a whole number of any.
        unit = math.lcm(*(shape[-1] * own.itemsize for shape, own in counts))
        sizes = [count * math.prod(shape) * own.itemsize for (shape, own), count in counts.items()]
        padded = [-(-size // unit) * unit for size in sizes]
        self.page_bytes = sum(padded)
        # Host memory is handed out when it is touched, so what is "available" there does not shrink as we map.
        budget = region.capacity if device.type == "cuda" else region.capacity // 2
        if fraction is not None:
            budget = int(fraction * region.capacity) - weight_bytes
            if budget * share < self.page_bytes:
                raise ValueError(
                    f"mem_fraction_static={fraction} allows {gib(budget + weight_bytes)}, which leaves no KV memory "
                    f"beside {gib(weight_bytes)} of weights"
                )
        self.budget = int(budget * share)
        self.max_pages = min(self.budget // self.page_bytes, (2**31 - 1) // page_size)  # slots are int32
        if max_tokens is not None:
            self.max_pages = min(self.max_pages, -(-max_tokens // page_size))
        # A budget that the user set is ours to fill. Otherwise mere cache should not crowd the trainer out.
        unlimited = fraction is None and max_tokens is None
        self.spare_pages = self.max_pages // 8 if unlimited else self.max_pages
        memory = region.take((self.max_pages, self.page_bytes), torch.uint8)
        self.blocks = [  # each [pages, layers, ..., page_size, width]
            block[:, :size].view(own).unflatten(1, (count, *shape))
            for block, size, ((shape, own), count) in zip(memory.split(padded, 1), sizes, counts.items(), strict=True)
        ]
        unassigned = {kind: iter(block.unbind(1)) for kind, block in zip(counts, self.blocks, strict=True)}
        self.layers = [next(unassigned[kind]) for kind in kinds]  # each [pages, ..., page_size, width]

    @property
    def pages(self) -> int:
        return min(self.max_pages, self.region.mapped // self.page_bytes, *self._worker_pages)

    def grow(self, pages: int) -> int:
        if min(pages, self.max_pages) > self.pages:
            self._worker_pages = self._ranks.call(type(self).grow, pages)
        region, needed = self.region, min(pages, self.max_pages) * self.page_bytes
        if needed > region.mapped:
            # Doubling keeps the calls to the driver few.
            ample = region.mapped + min(max(region.mapped, _LEAST_GROWTH), _MOST_GROWTH)
            room = region.mapped + region.available(needed - region.mapped + self._headroom) - self._headroom
            if self.neighbour is not None:  # which needs as many pages at first, and fewer later
                fair = self.budget // (self.page_bytes + self.neighbour.page_bytes) * self.page_bytes
                ample = min(ample, fair if needed <= fair else needed + _LEAST_GROWTH)
                room = min(room, self.budget - self.neighbour.region.mapped + region.granularity)
            size = min(max(needed, ample), room // region.granularity * region.granularity, region.used)
            try:
                region.map(size)
            except OutOfMemoryError:
                return self.pages  # a neighbour was quicker
        return self.pages

    def shrink(self) -> None:
        if self.region.device.type == "cuda":
            torch.cuda.current_stream(self.region.device).synchronize()
        self._ranks.call(type(self).shrink)
        self.release()

    def release(self) -> int:
        return self.region.unmap()

    def shortage(self, pages: int) -> Exception:
        return OutOfMemoryError(
            f"a sample needs {gib(pages * self.page_bytes)} of KV memory ({pages * self.page_size} tokens), but the "
            f"pool has {gib(self.pages * self.page_bytes)} and cannot grow: {self.region.device} has "
            f"{gib(self.region.available())} free, of which {gib(self._headroom)} are kept for temporaries. "
            "Free some memory and repeat the call"
        )


class WindowCache(KVCache):
    """That of the layers with a window, if others have none."""

    name = "the KV cache of sliding layers"

    # Under their own names, by which a worker tells the caches apart.

    def grow(self, pages: int) -> int:
        return super().grow(pages)

    def shrink(self) -> None:
        super().shrink()


class StateCache(KVCache):
    """The states of recurrent layers. Here a page is a slot, which holds those of one row."""

    name = "the recurrent states"

    def grow(self, pages: int) -> int:
        return super().grow(pages)

    def shrink(self) -> None:
        super().shrink()

    def shortage(self, pages: int) -> Exception:
        return OutOfMemoryError(
            f"a sample needs {gib(self.page_bytes)} for its recurrent state, but {self.region.device} has "
            f"{gib(self.region.available())} free, of which {gib(self._headroom)} are kept for temporaries. "
            "Free some memory and repeat the call"
        )


class Caches(NamedTuple):
    kv: KVCache
    states: StateCache | None = None
    windows: WindowCache | None = None

    @classmethod
    def create(
        cls,
        paged: Sequence[CacheSpec],
        recurrent: Sequence[CacheSpec],
        page_size: int,
        weights: Weights,
        max_tokens: int | None,
        fraction: float | None,
    ) -> Caches:
        """States may take half of the memory. Only a budget that the user has set keeps pages to the other half."""
        place = weights.dtype, weights.device, weights.ranks
        budget: dict[str, Any] = {
            "fraction": fraction,
            "weight_bytes": weights.size,
            "hosted": weights.hosted is not None,
        }
        share = 0.5 if recurrent and fraction is not None else 1.0
        windowed = [spec for spec in paged if spec.window is not None]
        if not recurrent and 0 < len(windowed) < len(paged):
            kv = KVCache(
                [spec for spec in paged if spec.window is None], page_size, *place, max_tokens=max_tokens, **budget
            )
            return cls._side_by_side(kv, WindowCache(windowed, page_size, *place, max_tokens=max_tokens, **budget))
        kv = KVCache(paged, page_size, *place, max_tokens=max_tokens, share=share, **budget)
        if not recurrent:
            return cls(kv)
        states = StateCache(recurrent, 1, *place, max_tokens=None, share=0.5, **budget)
        states.spare_pages = min(2 * states.spare_pages, states.max_pages, kv.spare_pages)
        return cls(kv, states)

    @classmethod
    def _side_by_side(cls, kv: KVCache, windows: WindowCache) -> Caches:
        """Windows never need more pages than the other layers, which may grow into whatever memory they leave."""
        kv.neighbour, windows.neighbour = weakref.proxy(windows), weakref.proxy(kv)
        both = min(kv.max_pages, max(1, kv.budget // (kv.page_bytes + windows.page_bytes)))
        kv.spare_pages = windows.spare_pages = both * kv.spare_pages // kv.max_pages
        windows.max_pages = min(windows.max_pages, both)
        return cls(kv, windows=windows)

    def layers(self, specs: Sequence[CacheSpec]) -> list[torch.Tensor]:
        """The memory of each of the paged `specs`."""
        plain = iter(self.kv.layers)
        windowed = plain if self.windows is None else iter(self.windows.layers)
        return [next(plain if spec.window is None else windowed) for spec in specs]

    @property
    def present(self) -> list[KVCache]:
        return [cache for cache in self if cache is not None]
