"""Models that mix sliding and full attention, whose sliding layers keep only their window."""

import numpy as np
import pytest
from support import assert_matches, random_prompts
from zoo import build, pair

from rollout.attention.shared_prefix import find_runs, runs_in_window

FAMILY = "gemma3_text"
PROMPT = random_prompts(70)[0]


def scheduler_of(engine):
    return engine._backend.loop.replicas[0].scheduler


@pytest.mark.parametrize(
    "options", [{}, {"model_impl": "transformers"}, {"tp_size": 2}, {"speculation": "on"}], ids=str
)
def test_a_sliding_layer_holds_its_window_and_the_next_turn_finds_it(make_engine, options):
    model, held = pair(FAMILY)[0], []
    engine = make_engine(model, disable_cuda_graph=True, **options)  # graphs run further ahead, on more pages
    scheduler = scheduler_of(engine)
    plan = scheduler.plan
    scheduler.plan = lambda: (held.append((scheduler.pool.held, scheduler.windows.pool.held)), plan())[1]
    batch = engine.rollout([PROMPT], n=2, max_new_tokens=90, seed=0)
    assert_matches(model, batch)
    full, sliding = max(held)[0], max(sliding for full, sliding in held if full > 12)
    assert full >= 4 + 2 * 6 - 1  # with drafts, one sample may end sooner
    assert sliding <= 2 * 5

    before = engine.stats()["cached_tokens"]
    assert_matches(model, engine.rollout([PROMPT + batch.completion_ids[0] + [5], [*PROMPT, 5]], max_new_tokens=2))
    assert engine.stats()["cached_tokens"] - before == 144 + 64


def test_a_prefix_whose_window_is_gone_is_computed_again(make_engine):
    model = pair(FAMILY)[0]
    engine = make_engine(model)
    [ids] = engine.rollout([PROMPT], max_new_tokens=90, seed=0).completion_ids
    assert_matches(model, engine.rollout([PROMPT + ids[:50]], max_new_tokens=2))
    assert engine.stats()["cached_tokens"] == 64  # and not 112, which the full layer has


def test_the_memory_that_windows_leave_goes_to_the_full_layers(make_engine, monkeypatch):
    for name in ("_LEAST_GROWTH", "_MOST_GROWTH"):  # in proportion to so small a model
        monkeypatch.setattr(f"rollout.runner.cache.{name}", 4096)
    model = build(FAMILY, num_hidden_layers=4, layer_types=["sliding_attention"] * 3 + ["full_attention"])
    engine = make_engine(model, device="cpu")  # a GPU maps no less than 2 MiB
    caches = engine._backend.loop.replicas[0].runner.caches
    # For all four layers, this is little more than half of what the samples need.
    caches.kv.budget = caches.windows.budget = 4 * 9 * (caches.kv.page_bytes + caches.windows.page_bytes)
    for cache in caches.present:
        cache.region.granularity, cache.spare_pages = 4096, 0
    assert_matches(model, engine.rollout(random_prompts(3, 4, 5, 6), max_new_tokens=250, seed=0))
    assert engine.stats()["preemptions"] == 0
    assert engine.stats()["bytes"]["kv_cache"] <= caches.kv.budget + 2 * 4096
    # The full layers now have memory that a long prompt's sliding layers need.
    assert_matches(model, engine.rollout(random_prompts(490), max_new_tokens=2))


def test_siblings_read_a_window_together_on_the_triton_kernels(make_engine):
    model = pair(FAMILY)[0]
    engine = make_engine(model, attention_backend="triton", max_running_requests=2, page_size=16)
    assert_matches(model, engine.rollout([PROMPT[:46]], n=2, max_new_tokens=8, seed=0))


def test_a_run_ends_in_the_sliding_layers_when_one_of_its_rows_has_moved_on():
    rows = np.arange(5)
    full = np.array([[1, 2, 3, 10], [1, 2, 3, 11], [4, 5, 6, 12], [4, 5, 6, 13], [7, 8, 9, 14]])
    sliding = np.array([[-1, 2, 3, 10], [-2, 2, 3, 11], [-3, 5, 6, 12], [-4, -4, 6, 13], [-5, 8, 9, 14]])
    runs = runs_in_window(sliding, rows, *find_runs(full, rows, np.full(5, 3), 4), reach=2)
    assert [column.tolist() for column in runs] == [[3, 3, 0, 0, 0], [2, 0, 0, 0, 0]]
