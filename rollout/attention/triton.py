"""Attention on our Triton kernels. It is planned in device memory, so graphs can hold prompts, and can repeat."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rollout.attention.protocol import Setup
from rollout.attention.shared_prefix import find_runs, runs_in_window
from rollout.common.request import Ints
from rollout.common.step import StepPlan
from rollout.kernels.attention.paged_triton import PagedAttention
from rollout.kernels.attention.reference import NO_SCORE_MOD, ScoreMod
from rollout.kernels.launch_triton import INTERPRETED
from rollout.kernels.tables import StepTokens
from rollout.memory.staging import upload_into

_SPARE_PROGRAMS = 16  # in a graph, for the tiles that the ends of prompts leave partly empty


class TritonAttention:
    capturable = True
    follows_device = True

    def __init__(self, setup: Setup) -> None:
        if not setup.caches[0].is_cuda and not INTERPRETED:
            raise ValueError("attention_backend='triton' needs a CUDA device")
        if setup.limits.page_size < 16:
            raise ValueError(f"the Triton back end needs a page_size of at least 16, not {setup.limits.page_size}")
        self._setup = setup
        self._kernels = {
            spec: PagedAttention(
                setup.region,
                setup.tables,
                spec.heads,
                cache,
                spec.window,
                setup.limits.rows,
                setup.batch_invariant,
                spec.latent,
                setup.dtype,
            )
            for spec, cache in setup.kinds.items()
        }
        self._by_layer = [(self._kernels[spec], cache) for spec, cache in zip(setup.specs, setup.caches, strict=True)]
        # As find_runs gives them, for the layers without a window and for those with each.
        self._windows = list(dict.fromkeys(spec.window for spec in self._kernels))
        self._runs = setup.region.take((len(self._windows), 2, setup.tables.rows), torch.int32)
        most_items = setup.limits.tokens // self._tokens_per_tile() + setup.limits.rows
        self._prompt_items = setup.region.take((1 + most_items, 4), torch.int32)
        self._decoding = self._prompt_programs = 0

    def _tokens_per_tile(self, count: int = 0) -> int:
        """One plan serves every kind of layer."""
        return min(kernels.tokens_per_tile(count) for kernels in self._kernels.values())

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        self._decoding = min(graph_size or plan.decoding, self._setup.limits.rows)
        runs = np.zeros(self._runs.shape, np.int32)
        runs[:, 0, plan.decoding :] = -1
        # If every layer has a window, rows give back the pages behind theirs, which a sibling may still need.
        if any(spec.window is None for spec in self._kernels):
            rows, starts = plan.rows[: plan.decoding], plan.starts[: plan.decoding]
            full_pages = starts // self._setup.limits.page_size
            longest = self._tokens_per_tile(self._decoding)
            longest = longest // plan.width * plan.width or longest  # a row's draft tokens stay together
            found = find_runs(plan.page_table, rows, full_pages, longest)
            for own, window in zip(runs[:, :, : plan.decoding], self._windows, strict=True):
                own[:] = found
                if window is not None and plan.windows is not None:
                    reach = -(-window // self._setup.limits.page_size)
                    # A row's drafts would be a run too, which no other row's pages keep from sliding away under it.
                    own[:] = runs_in_window(plan.windows.page_table, rows, *found, reach) if plan.width == 1 else 0
        upload_into(self._runs, runs)
        # A graph that can hold prompts also serves steps without any, so the last ones must not stay behind.
        if plan.decoding < len(plan.rows) or self._prompt_programs:
            items = self._cut_prompts(plan)
            upload_into(self._prompt_items[: 1 + len(items)], np.insert(items, 0, len(items), axis=0).astype(np.int32))
            self._prompt_programs = len(items)
            if graph_size and len(items):
                self._prompt_programs = graph_size // self._tokens_per_tile() + min(graph_size, _SPARE_PROGRAMS)

    def _cut_prompts(self, plan: StepPlan) -> Ints:
        tile = self._tokens_per_tile()
        tiles = -(-plan.counts // tile)
        tiles[: plan.decoding] = 0
        entry = np.repeat(np.arange(len(tiles)), tiles)
        offset = (np.arange(len(entry)) - (tiles.cumsum() - tiles)[entry]) * tile
        first_token = (plan.counts.cumsum() - plan.counts)[entry] + offset
        start = plan.starts[entry] + offset
        items = np.stack([first_token, np.minimum(tile, plan.counts[entry] - offset), plan.rows[entry], start], axis=1)
        longest_first: Ints = items[np.argsort(-start, kind="stable")]
        return longest_first

    def begin(self, tokens: StepTokens) -> None:
        self._tokens, self._decoding_tokens = tokens, tokens.first(self._decoding)
        if self._decoding:
            for spec, kernels in self._kernels.items():
                kernels.list_items(self._decoding_tokens, *self._runs[self._windows.index(spec.window)])

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        (kernels, cache), scales = self._by_layer[layer], self._setup.scales_of(layer)
        if self._prompt_programs:  # first, because it has few and long programs, which leave SMs to the decoding
            kernels.prefill(qkv, cache, self._tokens, self._prompt_items, self._prompt_programs, out, score_mod, scales)
        if self._decoding:
            kernels.decode(qkv, cache, self._decoding_tokens, out, score_mod, scales, self._prompt_programs > 0)
