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
        self._views: dict[tuple[KVCacheSpec, bool], list[KVIndex]] = {}  # by spec, and whether it is causal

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
        self._tokens, self._views = tokens, {}

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        spec, cache = self._setup.specs[layer], self._setup.caches[layer]
        kind = spec, score_mod.lookahead is None
        if kind not in self._views:
            self._views[kind] = list(self._locate(cache, spec.window, score_mod.lookahead))
        for (span, length), view in zip(self._batches, self._views[kind], strict=True):
            queries = qkv[span, : spec.heads].unflatten(0, (-1, length))
            out[span] = attend(queries, cache, view, score_mod, spec.latent, self._setup.scales_of(layer)).flatten(0, 1)

    def _locate(self, cache: Tensor, window: int | None, lookahead: Tensor | None) -> Iterator[KVIndex]:
        for span, length in self._batches:
            pages = self._setup.tables.pages_of(window)[self._tokens.rows[span][::length]]
            ahead = None if lookahead is None else lookahead[span].view(-1, length)
            yield locate(cache, pages, self._tokens.positions[span].view(-1, length), window, ahead)
