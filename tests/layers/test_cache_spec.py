"""Each layer keeps what its own spec says."""

import pytest
import torch
from support import assert_matches, random_prompts
from zoo import build

from rollout.layers.cache_spec import KVCacheSpec
from rollout.layers.ranks import Ranks
from rollout.runner.cache import KVCache


def make_cache(specs):
    budget = {"max_tokens": 48, "fraction": None, "weight_bytes": 0, "hosted": False}
    cache = KVCache(specs, 16, torch.bfloat16, torch.device("cpu"), Ranks(), **budget)
    assert cache.grow(3) == 3
    return cache


def test_layers_of_any_shape_and_dtype_share_a_page_without_overlap():
    specs = [KVCacheSpec(4, 2, 24), KVCacheSpec(4, 1, 10, 8, torch.float32), KVCacheSpec(8, 2, 24, 8)]
    cache = make_cache(specs)
    for index, layer in enumerate(cache.layers):
        layer.fill_(index)
    for index, (layer, spec) in enumerate(zip(cache.layers, specs, strict=True)):
        assert (layer.shape, layer.dtype) == ((3, 2, spec.kv_heads, 16, spec.dim), spec.dtype or torch.bfloat16)
        assert (layer == index).all()
        assert layer.stride(0) * layer.itemsize == cache.page_bytes


def test_layers_that_are_alike_waste_no_byte():
    assert make_cache([KVCacheSpec(4, 2, 24)] * 3).page_bytes == 3 * 2 * 2 * 16 * 24 * 2


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_model_whose_layers_differ_in_heads_and_width(make_engine, backend):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    full = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    model = build(
        "gemma4_text", **layers, **full, num_hidden_layers=2, num_kv_shared_layers=0, hidden_size_per_layer_input=0
    )
    engine = make_engine(model, attention_backend=backend, max_running_requests=8)
    caches = engine._backend.loop.replicas[0].runner.caches
    assert [layer.shape[2::2] for layer in (*caches.windows.layers, *caches.kv.layers)] == [(2, 16), (1, 32)]
    assert_matches(model, engine.rollout(random_prompts(37), n=2, max_new_tokens=3))  # which forks a page
