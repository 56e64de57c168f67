"""Attention on FlashInfer's FlashAttention-2 kernels. Its planner needs every length on the host, every step."""

from __future__ import annotations

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
from torch import Tensor

from rollout.attention.protocol import Setup
from rollout.common.request import Ints
from rollout.common.step import StepPlan
from rollout.kernels.attention.reference import NO_SCORE_MOD, ScoreMod
from rollout.kernels.tables import StepTokens
from rollout.layers.cache_spec import KVCacheSpec
from rollout.memory.staging import staged

_PLAN_BYTES = 1 << 20
_TILE = 128  # the most queries that FlashInfer puts in a tile


class _Planner:
    """Wrappers for one kind of layer and one kind of entry. A graph needs its own; all share these buffers."""

    def __init__(self, setup: Setup, spec: KVCacheSpec, floats: Tensor) -> None:
        self._setup, self._spec, self._floats = setup, spec, floats
        rows, take = setup.limits.rows, setup.region.take
        self._plan = take((_PLAN_BYTES + 64 * setup.limits.tokens,), torch.uint8)
        self._query_ends, self._page_ends, self._last_lengths = (take((rows + 1,), torch.int32) for _ in range(3))
        self._pages = take((rows * setup.limits.row_pages,), torch.int32)
        self._wrappers: dict[int | None, Wrapper] = {}

    def plan(self, page_table: Ints, rows: Ints, starts: Ints, counts: Ints, graph_size: int | None) -> Wrapper:
        size, window = self._setup.limits.page_size, self._spec.window
        cache = self._setup.caches[0]
        lengths = starts + counts
        # Pages behind the window may belong to another row by now. Positions count from the end, so they can go.
        first = np.zeros_like(starts) if window is None else np.maximum(starts - window + 1, 0) // size
        end = -(-lengths // size)
        columns = np.arange(end.max(initial=0))
        pages = page_table[rows, : len(columns)][(columns >= first[:, None]) & (columns < end[:, None])]
        page_counts, last_lengths = end - first, (lengths - 1) % size + 1
        if graph_size is not None:
            padding = 0, graph_size - len(rows)  # one key of page 0 each; nobody reads the result
            pages = np.pad(pages, padding)
            counts, page_counts, last_lengths = (
                np.pad(values, padding, constant_values=1) for values in (counts, page_counts, last_lengths)
            )
        arrays = np.append(0, counts.cumsum()), np.append(0, page_counts.cumsum()), pages, last_lengths
        wrapper = self._wrapper(graph_size)
        wrapper.plan(
            *(staged(values, cache.device, np.int32) for values in arrays),
            num_qo_heads=self._spec.heads,
            num_kv_heads=self._spec.kv_heads,
            head_dim_qk=self._spec.dim,
            page_size=size,
            causal=True,
            window_left=-1 if window is None else window - 1,
            q_data_type=cache.dtype,
            max_token_per_sequence=int(counts.max()),
        )
        return wrapper

    def _wrapper(self, graph_size: int | None) -> Wrapper:
        if graph_size not in self._wrappers:
            buffers = {}
            if graph_size is not None:
                buffers = {
                    "qo_indptr_buf": self._query_ends[: graph_size + 1],
                    "paged_kv_indptr_buf": self._page_ends[: graph_size + 1],
                    "paged_kv_indices_buf": self._pages,
                    "paged_kv_last_page_len_buf": self._last_lengths[:graph_size],
                }
            wrapper = Wrapper(self._floats, "HND", use_cuda_graph=graph_size is not None, backend="fa2", **buffers)
            wrapper.reset_workspace_buffer(self._floats, self._plan)
            self._wrappers[graph_size] = wrapper
        return self._wrappers[graph_size]


class FlashInferAttention:
    capturable = True
    follows_device = False

    def __init__(self, setup: Setup) -> None:
        for spec, cache in setup.kinds.items():
            if spec.latent:
                raise ValueError("attention_backend='flashinfer' does not serve a model with latent attention (MLA)")
            if cache.dtype == torch.float32 or spec.dim not in (64, 128, 256):
                raise ValueError(
                    "attention_backend='flashinfer' needs bfloat16 or float16 and a head_dim of 64, 128 or 256, "
                    f"not {cache.dtype} and {spec.dim}"
                )
        self._setup = setup
        floats = setup.region.take((max(_workspace_bytes(setup, spec) for spec in setup.kinds),), torch.uint8)
        self._planners = {spec: (_Planner(setup, spec, floats), _Planner(setup, spec, floats)) for spec in setup.kinds}
        self._planned: dict[KVCacheSpec, list[tuple[slice, Wrapper]]] = {}
        self._uploaded = torch.cuda.Event()

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        # A wrapper writes each plan to the same pinned buffer, which the last one must have left.
        self._uploaded.synchronize()
        decoding = graph_size or plan.decoding
        kinds = (
            (slice(plan.decoding), slice(decoding), decoding > 0),
            (slice(plan.decoding, None), slice(decoding, None), plan.decoding < len(plan.rows)),
        )
        for spec, planners in self._planners.items():
            pages = plan.pages_of(spec.window is not None)
            self._planned[spec] = [
                (tokens, planner.plan(pages, plan.rows[e], plan.starts[e], plan.counts[e], graph_size))
                for planner, (e, tokens, present) in zip(planners, kinds, strict=True)
                if present
            ]
        self._uploaded.record()

    def begin(self, tokens: StepTokens) -> None:
        pass

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        if any(each is not None for each in (score_mod.scale, score_mod.sinks, score_mod.lookahead)) or score_mod.cap:
            raise ValueError("attention_backend='flashinfer' does not serve a model that scales, caps or sinks scores")
        spec = self._setup.specs[layer]
        keys, values = self._setup.caches[layer].unbind(1)
        for tokens, wrapper in self._planned[spec]:
            wrapper.run(qkv[tokens, : spec.heads], (keys, values), out=out[tokens])


def _workspace_bytes(setup: Setup, spec: KVCacheSpec) -> int:
    """For partial results: a tile for every row of a graph, or two for every SM, whichever is more."""
    num_sms = torch.cuda.get_device_properties(setup.caches[0].device).multi_processor_count
    gqa_group = spec.heads // spec.kv_heads
    decode_tile = 16 if gqa_group <= 16 else _TILE
    in_graph = setup.limits.rows * (decode_tile + gqa_group) + decode_tile
    queries = max(in_graph, (2 * num_sms // spec.kv_heads + 1) * _TILE)
    return spec.heads * queries * (spec.dim + 2) * 4
