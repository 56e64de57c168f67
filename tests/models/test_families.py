"""The families that differ from Llama by more than their biases, on our own decoder."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from serving import with_adapter
from support import assert_matches, gaps, random_prompts, reference_logprobs
from transformers import AutoModelForCausalLM
from zoo import LARGE_GEMMA4, ON_BOTH_PATHS, WINDOW, build, pair, projections

from weight_sync import WeightSync

PROMPT = random_prompts(2 * WINDOW + 1)[0]  # two full pages


def assert_serves(engine, model, **options):
    assert_matches(model, engine.rollout([PROMPT], max_new_tokens=3, **options))


@pytest.mark.parametrize("family", ON_BOTH_PATHS)
def test_from_a_folder_under_preemption_from_the_cache_and_after_a_push(make_engine, tmp_path, family):
    a, b = pair(family)
    a.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, chunked_prefill_size=24, max_total_tokens=80)
    assert engine.stats()["model_impl"] == "rollout"
    assert_serves(engine, a)
    prompts = [PROMPT + rest for rest in random_prompts(5, 6, seed=1)]  # two groups, which outgrow the pool
    assert_matches(a, engine.rollout(prompts, n=2, max_new_tokens=5, seed=0))
    assert engine.stats()["cached_tokens"] > 0 < engine.stats()["preemptions"]
    WeightSync(b, engine).push()
    assert_serves(engine, b)


@pytest.mark.parametrize("family", [family for family in ON_BOTH_PATHS if not family.startswith("olmo")])
def test_a_live_model_with_an_adapter_on_two_ranks(make_engine, family):
    model = pair(family)[0]
    tuned = with_adapter(model, targets=projections(model))
    engine = make_engine(model, tp_size=1 if family == "gemma4_text" else 2)
    engine.load_lora_adapter("tuned", tuned)
    assert_serves(engine, model)
    assert_serves(engine, tuned, lora_path="tuned")


@pytest.mark.parametrize("family", ["gemma2", "olmo2", "glm4", "gemma4_text", "gpt_oss", "glm4_moe_lite"])
def test_deterministic_mode(make_engine, family):
    engine = make_engine(pair(family)[0], deterministic=True, chunked_prefill_size=16)
    batch = engine.rollout([PROMPT, PROMPT[:3]], n=2, max_new_tokens=5)
    assert_matches(pair(family)[0], batch)
    assert engine.logprobs(batch.prompt_ids, batch.completion_ids) == batch.logprobs


@pytest.mark.parametrize("options", [{"tp_size": 2}, {"deterministic": True}], ids=str)
def test_gemma4_with_keys_as_values_and_experts_beside_its_mlp(make_engine, tmp_path, options):
    a, b = (build("gemma4_text", seed, **LARGE_GEMMA4) for seed in range(2))
    a.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, chunked_prefill_size=24, **options)
    assert engine.stats()["model_impl"] == "rollout"
    assert_serves(engine, a)
    WeightSync(b, engine).push()
    assert_serves(engine, b)


@pytest.mark.parametrize(
    ("family", "idle"),
    [("gemma4_text", "model.layers.3.self_attn.k_proj.weight"), ("deepseek_v3", "model.layers.2.eh_proj.weight")],
)
def test_published_tensors_that_the_model_does_not_use(make_engine, tmp_path, family, idle):
    model, file = build(family, num_nextn_predict_layers=1), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    save_file({**load_file(file), idle: torch.ones(4, 8)}, file, {"format": "pt"})
    assert_serves(make_engine(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "cells"),
    [("deepseek_v3", 2 * (16 + 16)), ("gemma4_text", 2 * 2 * (16 + 32))],
    ids=["only the latent", "only the layers with keys of their own"],
)
def test_what_a_token_takes_in_the_cache(make_engine, family, cells):
    caches = make_engine(pair(family)[0])._backend.loop.replicas[0].runner.caches
    assert sum(cache.page_bytes for cache in caches.present) == caches.kv.page_size * cells * torch.float32.itemsize


def test_latent_attention_with_yarn_and_halves(make_engine):
    rope = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 128}
    model = build("deepseek_v3", rope_interleave=False, rope_parameters={**rope, "mscale": 0.7, "mscale_all_dim": 1.5})
    engine = make_engine(model)
    assert engine.stats()["model_impl"] == "rollout"
    assert_serves(engine, model)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "deepseek_v3"])
def test_16_bits_shared_with_the_trainer_are_as_close_to_fp32_as_its_own(make_engine, pytestconfig, tmp_path, family):
    pair(family)[0].save_pretrained(tmp_path)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    exact = copy.deepcopy(narrow).float()
    engine = make_engine(narrow.to(pytestconfig.getoption("--device")), share_weights=True)
    batch = engine.rollout(random_prompts(5, 30), n=6, max_new_tokens=10, seed=0)
    rows = zip(batch.prompt_ids, batch.completion_ids, strict=True)
    theirs = torch.cat([reference_logprobs(narrow, *row) - reference_logprobs(exact, *row) for row in rows])
    assert gaps(exact, batch).median() <= 1.5 * theirs.abs().median()


def test_each_type_of_layer_has_its_own_rope(make_engine):
    full = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 30.0}}
    model = build("gemma3_text", rope_parameters=rope, attn_logit_softcapping=1.0, final_logit_softcapping=4.0)
    assert_serves(make_engine(model), model)
    model.config.rope_parameters["sliding_attention"]["rope_theta"] = 900.0
    with pytest.raises(ValueError, match="does not compute with the RoPE settings"):
        make_engine(model)


def test_long_rope_has_its_short_factors(make_engine):
    rope = {"rope_type": "longrope", "rope_theta": 50.0, "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
    model = build("phi3", original_max_position_embeddings=48, rope_parameters=rope)
    engine = make_engine(model)
    assert (engine.stats()["model_impl"], engine.stats()["context_length"]) == ("rollout", 48)
    assert_serves(engine, model)


@pytest.mark.parametrize(
    ("family", "ranks", "reason"),
    [("olmo2", 2, "across all heads"), ("phi3", 4, "one matrix"), ("gemma4_text", 2, "an embedding for each layer")],
)
def test_what_cannot_be_sharded_is_refused(make_engine, family, ranks, reason):
    with pytest.raises(ValueError, match=reason):
        make_engine(pair(family)[0], tp_size=ranks)
