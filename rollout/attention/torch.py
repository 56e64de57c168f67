"""Attention on torch alone: the CPU's back end."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from rollout.attention.protocol import Setup
from rollout.common.step import StepPlan
from rollout.kernels.attention.reference import NO_SCORE_MOD, KVIndex, ScoreMod, attend, locate
from rollout.kernels.tables import StepTokens

_GATHER_BYTES = 1 << 22  # keys that are gathered at once, so that they are still in cache when they are used


class TorchAttention:
    capturable = False
    follows_device = False

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._batches: list[tuple[slice, int]] = []  # (tokens, how many of them are one sequence's)
        self._views: dict[int | None, list[KVIndex]] = {}

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        self._batches = list(self._split(plan))

    def _split(self, plan: StepPlan) -> Iterator[tuple[slice, int]]:
        if self._setup.batch_invariant:  # each token as if it were decoding alone
            yield from ((slice(token, token + 1), 1) for token in range(int(plan.counts.sum())))
            return
        if plan.decoding:
            kv_heads, _, dim = self._setup.cache.shape[3:]
            row_bytes = (int(plan.starts[: plan.decoding].max()) + 1) * kv_heads * dim * self._setup.cache.itemsize
            stride = max(1, _GATHER_BYTES // row_bytes)
            for start in range(0, plan.decoding, stride):
                yield slice(start, min(start + stride, plan.decoding)), 1
        start = plan.decoding
        for count in plan.counts[plan.decoding :].tolist():
            yield slice(start, start + count), count
            start += count

    def begin(self, tokens: StepTokens) -> None:
        cache, pages = self._setup.cache[:, 0], self._setup.tables.pages
        self._views = {
            window: [
                locate(cache, pages[tokens.rows[span][::length]], tokens.positions[span].view(-1, length), window)
                for span, length in self._batches
            ]
            for window in set(self._setup.windows)
        }

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        cache = self._setup.cache[:, layer]
        for (span, length), view in zip(self._batches, self._views[self._setup.windows[layer]], strict=True):
            queries = qkv[span, : self._setup.heads].unflatten(0, (-1, length))
            out[span] = attend(queries, cache, view, score_mod).flatten(0, 1)
