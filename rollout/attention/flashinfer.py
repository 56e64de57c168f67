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
from rollout.memory.staging import staged

_PLAN_BYTES = 1 << 20
_TILE = 128  # the most queries that FlashInfer puts in a tile


class _Planner:
    """Wrappers for one window and one kind of entry. A graph needs its own; all share these buffers."""

    def __init__(self, setup: Setup, window: int | None, floats: Tensor) -> None:
        self._setup, self._window, self._floats = setup, window, floats
        rows, take = setup.limits.rows, setup.region.take
        self._plan = take((_PLAN_BYTES + 64 * setup.limits.tokens,), torch.uint8)
        self._query_ends, self._page_ends, self._last_lengths = (take((rows + 1,), torch.int32) for _ in range(3))
        self._pages = take((rows * setup.limits.row_pages,), torch.int32)
        self._wrappers: dict[int | None, Wrapper] = {}

    def plan(self, page_table: Ints, rows: Ints, starts: Ints, counts: Ints, graph_size: int | None) -> Wrapper:
        size, cache = self._setup.limits.page_size, self._setup.cache
        lengths = starts + counts
        # Pages behind the window may belong to another row by now. Positions count from the end, so they can go.
        first = np.zeros_like(starts) if self._window is None else np.maximum(starts - self._window + 1, 0) // size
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
            num_qo_heads=self._setup.heads,
            num_kv_heads=cache.shape[3],
            head_dim_qk=cache.shape[5],
            page_size=size,
            causal=True,
            window_left=-1 if self._window is None else self._window - 1,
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
        kv_heads, _, dim = setup.cache.shape[3:]
        if setup.cache.dtype == torch.float32 or dim not in (64, 128, 256):
            raise ValueError(
                "attention_backend='flashinfer' needs bfloat16 or float16 and a head_dim of 64, 128 or 256, "
                f"not {setup.cache.dtype} and {dim}"
            )
        self._setup = setup
        # Partial results: a tile for every row of a graph, or two for every SM, whichever is more.
        num_sms = torch.cuda.get_device_properties(setup.cache.device).multi_processor_count
        decode_tile = 16 if setup.heads // kv_heads <= 16 else _TILE
        queries = max(
            setup.limits.rows * (decode_tile + setup.heads // kv_heads) + decode_tile,
            (2 * num_sms // kv_heads + 1) * _TILE,
        )
        floats = setup.region.take((setup.heads * queries * (dim + 2) * 4,), torch.uint8)
        self._planners = {
            window: (_Planner(setup, window, floats), _Planner(setup, window, floats))
            for window in dict.fromkeys(setup.windows)
        }
        self._planned: dict[int | None, list[tuple[slice, Wrapper]]] = {}
        self._uploaded = torch.cuda.Event()

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        # A wrapper writes each plan to the same pinned buffer, which the last one must have left.
        self._uploaded.synchronize()
        decoding = graph_size or plan.decoding
        kinds = (
            (slice(plan.decoding), slice(decoding), decoding > 0),
            (slice(plan.decoding, None), slice(decoding, None), plan.decoding < len(plan.rows)),
        )
        for window, planners in self._planners.items():
            self._planned[window] = [
                (tokens, planner.plan(plan.page_table, plan.rows[e], plan.starts[e], plan.counts[e], graph_size))
                for planner, (e, tokens, present) in zip(planners, kinds, strict=True)
                if present
            ]
        self._uploaded.record()

    def begin(self, tokens: StepTokens) -> None:
        pass

    def attend(self, layer: int, qkv: Tensor, out: Tensor, score_mod: ScoreMod = NO_SCORE_MOD) -> None:
        if score_mod != NO_SCORE_MOD:
            raise ValueError("attention_backend='flashinfer' does not serve a model that scales, caps or sinks scores")
        keys, values = self._setup.cache[:, layer].unbind(1)
        for tokens, wrapper in self._planned[self._setup.windows[layer]]:
            wrapper.run(qkv[tokens, : self._setup.heads], (keys, values), out=out[tokens])
