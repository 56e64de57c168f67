"""What the runner asks of an attention back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.common.step import BatchLimits, StepPlan
from rollout.kernels.attention.reference import NO_SCORE_MOD, ScoreMod
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.cache_spec import KVCacheSpec
from rollout.memory import Region


class Setup(NamedTuple):
    specs: Sequence[KVCacheSpec]  # by layer
    caches: Sequence[Tensor]  # by layer, [pages, 2, kv_heads, page_size, dim]
    tables: RowTables
    limits: BatchLimits
    region: Region  # for the back end's own buffers; they hold nothing from one `prepare` to the next
    batch_invariant: bool = False  # as in `Kernels`
    scales: Sequence[Tensor] = ()  # by layer, if the caches are in FP8
    dtype: torch.dtype | None = None  # the model's

    def scales_of(self, layer: int) -> Tensor | None:
        return self.scales[layer] if self.scales else None

    @property
    def kinds(self) -> dict[KVCacheSpec, Tensor]:
        """Each distinct spec, with the cache of one of its layers. What is planned for that serves them all."""
        return dict(zip(self.specs, self.caches, strict=True))


class Attention(Protocol):
    capturable: bool  # `begin` and `attend` can go into a CUDA graph
    follows_device: bool  # one `prepare` serves while the same rows decode, and a graph can hold prompts

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        """The host's part, outside any graph. With `graph_size`, the plan only decodes, padded to that many tokens."""

    def begin(self, tokens: StepTokens) -> None:
        """Once a step, when the tokens' positions are on the device."""

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        """From the queries in `qkv` [T, heads + 2 * kv_heads, dim] to `out` [T, heads, dim]."""
