"""The KV cache's memory. Pages are outermost, so the cache grows by mapping more memory at its end."""

from __future__ import annotations

import math

import torch

from rollout.errors import OutOfMemoryError
from rollout.layers.cache_spec import AttentionShape
from rollout.memory import gib, new_region

_LEAST_GROWTH, _MOST_GROWTH = 1 << 24, 1 << 30
_HEADROOM = 1 << 30  # left to torch, for the temporaries of details and scores


class KVCache:
    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        max_tokens: int | None,
        fraction: float | None,
        weight_bytes: int,
        hosted: bool,
    ) -> None:
        """If `hosted`, transformers' modules run too, whose temporaries all come from torch."""
        self._headroom = _HEADROOM * (4 if hosted and device.type == "cuda" else 1)
        self.region = region = new_region(device, "the KV cache")
        page = (len(shape.layers), 2, shape.kv_heads, page_size, shape.dim)
        self.page_size, self._page_bytes = page_size, math.prod(page) * dtype.itemsize
        # Host memory is handed out when it is touched, so what is "available" there does not shrink as we map.
        budget = region.capacity if device.type == "cuda" else region.capacity // 2
        if fraction is not None:
            budget = int(fraction * region.capacity) - weight_bytes
            if budget < self._page_bytes:
                raise ValueError(
                    f"mem_fraction_static={fraction} allows {gib(budget + weight_bytes)}, which leaves no KV memory "
                    f"beside {gib(weight_bytes)} of weights"
                )
        self.max_pages = min(budget // self._page_bytes, (2**31 - 1) // page_size)  # slots are int32
        if max_tokens is not None:
            self.max_pages = min(self.max_pages, -(-max_tokens // page_size))
        # A budget that the user set is ours to fill. Otherwise mere cache should not crowd the trainer out.
        unlimited = fraction is None and max_tokens is None
        self.spare_pages = self.max_pages // 8 if unlimited else self.max_pages
        self.tensor = region.take((self.max_pages, *page), dtype)  # [pages, layers, 2, kv_heads, page_size, dim]

    @property
    def pages(self) -> int:
        return min(self.max_pages, self.region.mapped // self._page_bytes)

    def grow(self, pages: int) -> int:
        region, needed = self.region, min(pages, self.max_pages) * self._page_bytes
        if needed > region.mapped:
            # Doubling keeps the calls to the driver few.
            ample = region.mapped + min(max(region.mapped, _LEAST_GROWTH), _MOST_GROWTH)
            room = region.mapped + region.available(needed - region.mapped + self._headroom) - self._headroom
            size = min(max(needed, ample), room // region.granularity * region.granularity, region.used)
            try:
                region.map(size)
            except OutOfMemoryError:
                return self.pages  # a neighbour was quicker
        return self.pages

    def release(self) -> int:
        return self.region.unmap()

    def shortage(self, pages: int) -> Exception:
        return OutOfMemoryError(
            f"a sample needs {gib(pages * self._page_bytes)} of KV memory ({pages * self.page_size} tokens), but the "
            f"pool has {gib(self.pages * self._page_bytes)} and cannot grow: {self.region.device} has "
            f"{gib(self.region.available())} free, of which {gib(self._headroom)} are kept for temporaries. "
            "Free some memory and repeat the call"
        )
