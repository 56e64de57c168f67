"""Attention on torch alone: the CPU's back end."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from rollout.attention.protocol import Setup
from rollout.common.step import StepPlan
from rollout.kernels.attention.reference import NO_SCORE_MOD, KVIndex, ScoreMod, attend, locate
from rollout.kernels.tables import StepTokens
from rollout.layers.cache_spec import KVCacheSpec

_GATHER_BYTES = 1 << 22  # keys that are gathered at once, so that they are still in cache when they are used


class TorchAttention:
    capturable = False
    follows_device = False

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._kinds = setup.kinds
        self._batches: list[tuple[slice, int]] = []  # (tokens, how many of them are one sequence's)
        self._views: dict[KVCacheSpec, list[KVIndex]] = {}

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        self._batches = list(self._split(plan))

    def _split(self, plan: StepPlan) -> Iterator[tuple[slice, int]]:
        if self._setup.batch_invariant:  # each token as if it were decoding alone
            yield from ((slice(token, token + 1), 1) for token in range(int(plan.counts.sum())))
            return
        if plan.decoding:
            key_bytes = max(spec.kv_heads * spec.dim * cache.itemsize for spec, cache in self._kinds.items())
            row_bytes = (int(plan.starts[: plan.decoding].max()) + 1) * key_bytes
            stride = max(1, _GATHER_BYTES // row_bytes)
            for start in range(0, plan.decoding, stride):
                yield slice(start, min(start + stride, plan.decoding)), 1
        start = plan.decoding
        for count in plan.counts[plan.decoding :].tolist():
            yield slice(start, start + count), count
            start += count

    def begin(self, tokens: StepTokens) -> None:
        pages = self._setup.tables.pages
        self._views = {
            spec: [
                locate(cache, pages[tokens.rows[span][::length]], tokens.positions[span].view(-1, length), spec.window)
                for span, length in self._batches
            ]
            for spec, cache in self._kinds.items()
        }

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        spec, cache = self._setup.specs[layer], self._setup.caches[layer]
        for (span, length), view in zip(self._batches, self._views[spec], strict=True):
            queries = qkv[span, : spec.heads].unflatten(0, (-1, length))
            out[span] = attend(queries, cache, view, score_mod).flatten(0, 1)
