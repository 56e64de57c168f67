"""What a model's layers keep of their tokens. The pool and the scheduler see only the sizes and the lifetimes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch


class CacheSpec(Protocol):
    """One layer's. Specs are hashable, and equal ones mean that the same kernels serve their layers."""

    @property
    def window(self) -> int | None:
        """For how many tokens an entry is needed, its own included; None for ever."""

    @property
    def dtype(self) -> torch.dtype | None:
        """None for the model's."""

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Of the layer's block in each page: [..., page_size, width]."""


@dataclass(frozen=True)
class KVCacheSpec:
    """Keys and values."""

    heads: int  # of the queries that read them
    kv_heads: int  # fewer, under grouped-query attention (GQA)
    dim: int
    window: int | None = None
    dtype: torch.dtype | None = None
    latent: int = 0  # if not 0, the values are the keys' first so many cells, and are not stored again (MLA)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.dim

    @property
    def qkv_shape(self) -> tuple[int, int]:
        """Of one token's queries, keys and values."""
        return self.heads + 2 * self.kv_heads, self.dim

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return 1 if self.latent else 2, self.kv_heads, page_size, self.dim


@dataclass(frozen=True)
class StateSpec:
    """A part of a recurrent layer's state. Its size is fixed, so it is kept in a slot for each row, not in pages."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    window: None = None

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return self.shape


def in_fp8(specs: Sequence[KVCacheSpec]) -> tuple[KVCacheSpec, ...]:
    return tuple(replace(spec, dtype=torch.uint8) for spec in specs)


def scale_specs(specs: Sequence[KVCacheSpec]) -> tuple[KVCacheSpec, ...]:
    """A cache in FP8 has a scale for each key and each value. Those lie in the same pages, as a layer of their own."""
    return tuple(replace(spec, dim=1, dtype=torch.float32) for spec in specs if spec.dtype == torch.uint8)


def max_window(specs: Iterable[CacheSpec]) -> int | None:
    """The furthest that any layer looks back; None if one sees everything."""
    windows = [spec.window for spec in specs]
    return None if None in windows else max(window or 0 for window in windows)
