"""One layer's decode attention with each back end, on the same pages: python benchmarks/attention.py"""

from __future__ import annotations

import numpy as np
import torch
from workloads import BYTES_PER_S, DENSE, MODELS

from rollout.attention import Setup, create_backend
from rollout.common.step import BatchLimits, StepPlan
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.cache_spec import KVCacheSpec
from rollout.memory import new_region

LAYERS, PAGES = 12, 2400  # together far more than the L2 cache holds
LIMITS = BatchLimits(rows=1024, context=8192, page_size=64, chunk=64)
# (groups, samples in each, prompt tokens, the least and the most tokens of its own that a sample has)
SHAPES = {
    "1 x 600": (1, 1, 128, 472, 472),
    "24 x 2000": (24, 1, 256, 1744, 1744),
    "64 uneven": (64, 1, 64, 16, 3000),
    "32 groups of 5": (32, 5, 256, 500, 500),
    "16 groups of 4, long prompt": (16, 4, 4096, 300, 300),
    "16 groups of 16, long prompt": (16, 16, 4096, 100, 100),
    "128 groups of 8, short": (128, 8, 128, 50, 50),
}


def make_plan(groups: int, samples: int, prompt: int, least: int, most: int) -> tuple[StepPlan, int]:
    """A decoding step over shuffled pages, and the distinct tokens that it reads."""
    chance, count, shared = np.random.default_rng(0), groups * samples, prompt // LIMITS.page_size
    own = chance.integers(least, most + 1, count, np.int32)
    pages, table = iter(chance.permutation(PAGES)), np.zeros((count, LIMITS.row_pages), np.int32)
    for row in range(count):
        first = shared if row % samples else 0
        table[row, :first] = table[row - 1, :first]
        for index in range(first, -(-(prompt + own[row]) // LIMITS.page_size)):
            table[row, index] = next(pages)
    rows, lengths = np.arange(count, dtype=np.int32), prompt + own
    return StepPlan(rows, lengths - 1, np.ones_like(rows), lengths, count, table, []), groups * prompt + int(own.sum())


def microseconds(backend: str, heads: int, cache: torch.Tensor, plan: StepPlan) -> float:
    region, count = new_region(cache.device, "buffers"), plan.decoding
    tables = RowTables(region, LIMITS)
    specs = [KVCacheSpec(heads, cache.shape[3], cache.shape[5])] * LAYERS
    attention = create_backend(backend, Setup(specs, cache.unbind(1), tables, LIMITS, region))
    region.map()
    tables.pages[:count] = torch.from_numpy(plan.page_table)
    rows, positions = (torch.from_numpy(values).cuda() for values in (plan.rows, plan.starts))
    qkv = torch.randn(count, heads + 2 * cache.shape[3], cache.shape[5], dtype=cache.dtype, device="cuda")
    out = qkv[:, :heads].clone()
    attention.prepare(plan, count)
    attention.begin(StepTokens(rows, rows, positions, rows))
    torch.cuda.synchronize()
    attention.attend(0, qkv, out)
    graph, start, end = torch.cuda.CUDAGraph(), torch.cuda.Event(True), torch.cuda.Event(True)
    with torch.cuda.graph(graph):
        for layer in range(LAYERS):
            attention.attend(layer, qkv, out)
    graph.replay()
    start.record()
    for _ in range(10):
        graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / (10 * LAYERS)


def main() -> None:
    print(f"{'model':13} {'shape':29} {'triton us':>9} {'of copy':>8} {'flashinfer us':>14}")
    for model in DENSE:
        config = MODELS[model]
        heads, kv_heads, dim = (config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        cache = torch.randn(PAGES, LAYERS, 2, kv_heads, LIMITS.page_size, dim, dtype=torch.bfloat16, device="cuda")
        for name, shape in SHAPES.items():
            plan, tokens = make_plan(*shape)
            ours, theirs = (microseconds(backend, heads, cache, plan) for backend in ("triton", "flashinfer"))
            floor = 1e6 * tokens * 4 * kv_heads * dim / BYTES_PER_S
            print(f"{model:13} {name:29} {ours:9.1f} {floor / ours:8.0%} {theirs:14.1f}")


if __name__ == "__main__":
    main()
