"""Keys and values in FP8, through the engine."""

import copy

import pytest
import torch
from support import gaps, random_prompts, tiny_model
from transformers import DynamicCache
from zoo import build

from weight_sync import WeightSync

PROMPTS = random_prompts(5, 40, 17)
FP8 = {"kv_cache_dtype": "fp8_e4m3"}


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class RoundingCache(DynamicCache):
    def update(self, keys, values, *more, **options):
        return super().update(rounded(keys), rounded(values), *more, **options)


def rounding(model):
    """It rounds each head's key and value under a scale of their own."""
    model = copy.deepcopy(model)
    model.register_forward_pre_hook(
        lambda _, ids, options: (ids, {**options, "past_key_values": RoundingCache(config=model.config)}),
        with_kwargs=True,
    )
    return model


def assert_rounds_like(model, batch):
    """A value on the border of two codes may go either way, which moves the tokens after it."""
    assert gaps(rounding(model), batch).quantile(0.6) < 1e-4
    assert gaps(model, batch).median() > 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"max_total_tokens": 80}),  # which preempts
        ("llama", {"tp_size": 2}),
        ("llama", {"deterministic": True, "speculation": "on"}),
        ("llama", {"attention_backend": "triton"}),
        ("gemma4_text", {}),
        ("gpt_oss", {}),
        ("qwen3_5_text", {}),
    ],
)
def test_it_matches_a_model_that_rounds_its_cache(make_engine, family, options):
    model = tiny_model(family) if family in ("llama", "qwen3") else build(family)
    engine = make_engine(model, **FP8, **options)
    assert engine.stats()["kv_cache_dtype"] == "fp8_e4m3"
    assert_rounds_like(model, engine.rollout(PROMPTS, n=2, max_new_tokens=3 if "attention_backend" in options else 12))


def test_the_scales_follow_the_weights_and_stay_with_cached_prefixes(make_engine):
    model = tiny_model("llama")
    engine = make_engine(model, **FP8)
    engine.rollout(PROMPTS, max_new_tokens=2)
    with torch.no_grad():
        for layer in model.model.layers:
            for large, small in ("k_proj", "q_proj"), ("o_proj", "v_proj"):
                getattr(layer.self_attn, large).weight *= 1e4
                getattr(layer.self_attn, small).weight /= 1e4
    WeightSync(model, engine).push()
    for cached in (0, 32):
        batch = engine.rollout(PROMPTS[1:2], n=3, max_new_tokens=8)
        assert engine.stats()["cached_tokens"] == cached
        assert_rounds_like(model, batch)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_large_bias_of_the_keys_does_not_drown_them(make_engine, backend):
    """As Qwen2.5's is, in the cells that RoPE turns slowly."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, initializer_range=0.1)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.view(2, 2, 8)[..., 6:] = torch.tensor([[130.0, -170], [90, 210]])
    batch = make_engine(model, **FP8, attention_backend=backend).rollout(PROMPTS[1:], max_new_tokens=1, n=16)
    assert gaps(model, batch).mean() < 0.03
    plain = make_engine(model).rollout(PROMPTS[1:], max_new_tokens=1, n=16)
    assert gaps(rounding(model), plain).mean() > 2 * gaps(model, batch).mean()


def test_it_takes_half_the_memory_and_its_scales(make_engine):
    model = tiny_model(head_dim=128)
    plain, fp8 = (
        make_engine(model, dtype="bfloat16", **options)._backend.loop.replicas[0].runner.cache.page_bytes
        for options in ({}, FP8)
    )
    assert fp8 / plain == 132 / 256


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("gpt_oss", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be"),
        ("gpt_oss", {**FP8, "model_impl": "transformers"}, "needs our own decoder"),
        ("deepseek_v3", FP8, "MLA"),
    ],
)
def test_what_it_cannot_serve_is_refused(make_engine, family, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_engine(build(family), **options)
