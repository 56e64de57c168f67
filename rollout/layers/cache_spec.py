"""What a model's layers keep in the KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class KVCacheSpec:
    """The keys and values that one layer keeps."""

    kv_heads: int  # fewer than the query heads under grouped-query attention (GQA)
    dim: int
    window: int | None  # of sliding-window attention: the tokens that a query sees, itself included


class AttentionShape(NamedTuple):
    heads: int
    layers: tuple[KVCacheSpec, ...]  # which differ only in their windows

    @property
    def kv_heads(self) -> int:
        return self.layers[0].kv_heads

    @property
    def dim(self) -> int:
        return self.layers[0].dim

    @property
    def max_window(self) -> int | None:
        """The furthest that any layer looks back; None if one sees everything."""
        windows = [layer.window for layer in self.layers]
        return None if None in windows else max(window or 0 for window in windows)
