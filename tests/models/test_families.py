"""The families that differ from Llama by their norms, scales or rotation, on our own decoder."""

import pytest
from serving import with_adapter
from support import assert_matches, random_prompts
from zoo import ON_BOTH_PATHS, WINDOW, build, pair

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
    names = {name.rpartition(".")[2] for name, _ in model.named_modules() if name.endswith("_proj")}
    targets = ["q_proj", "o_proj"] if family == "qwen2_moe" else sorted(names)  # whose experts have such names too
    tuned = with_adapter(model, targets=targets)
    engine = make_engine(model, tp_size=2)
    engine.load_lora_adapter("tuned", tuned)
    assert_serves(engine, model)
    assert_serves(engine, tuned, lora_path="tuned")


@pytest.mark.parametrize("family", ["gemma2", "olmo2", "glm4"])
def test_deterministic_mode(make_engine, family):
    engine = make_engine(pair(family)[0], deterministic=True, chunked_prefill_size=16)
    batch = engine.rollout([PROMPT, PROMPT[:3]], n=2, max_new_tokens=5)
    assert_matches(pair(family)[0], batch)
    assert engine.logprobs(batch.prompt_ids, batch.completion_ids) == batch.logprobs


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


@pytest.mark.parametrize(("family", "ranks", "reason"), [("olmo2", 2, "across all heads"), ("phi3", 4, "one matrix")])
def test_what_cannot_be_sharded_is_refused(make_engine, family, ranks, reason):
    with pytest.raises(ValueError, match=reason):
        make_engine(pair(family)[0], tp_size=ranks)
