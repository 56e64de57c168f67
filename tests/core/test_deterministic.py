"""With deterministic=True, nothing but a sample's prompt, seed and weights decides a bit of it."""

import random

import pytest
import torch
from serving import with_adapter
from support import assert_matches, random_prompts, tiny_model

from rollout import RolloutEngine

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PROMPTS = random_prompts(5, 37, 18)
SAMPLING = {"n": 2, "max_new_tokens": 14, "temperature": 0.8, "top_p": 0.9, "seed": 7}


def bits(batch, rows=slice(None)):
    return batch.completion_ids[rows], batch.logprobs[rows]


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("qwen3", {}, {}),
        ("llama", {"attention_bias": True, "intermediate_size": 104, "vocab_size": 333}, {"dtype": "bfloat16"}),
        ("mistral", {"sliding_window": 20}, {"dtype": "bfloat16", "fp32_head": True}),
        ("qwen3_moe", EXPERTS, {"dtype": "bfloat16"}),
        ("qwen2", {}, {"tp_size": 2}),
    ],
)
def test_batch_order_chunks_cache_preemption_and_drafts_change_no_bit(make_engine, family, shape, options):
    model, options = tiny_model(family, **shape), {"deterministic": True, **options}
    engine = make_engine(model, **options)
    alone = [engine.rollout([prompt], prompt_indices=[index], **SAMPLING) for index, prompt in enumerate(PROMPTS)]
    if "dtype" not in options:
        assert_matches(model, alone[1], 0.8)
    cramped = make_engine(model, chunked_prefill_size=7, max_total_tokens=128, speculation="on", **options)
    for each, order in ((engine, [2, 0, 1]), (cramped, [0, 1, 2]), (cramped, [1, 2, 0])):
        batch = each.rollout([PROMPTS[index] for index in order], prompt_indices=order, **SAMPLING)
        for place, index in enumerate(order):
            assert bits(batch, slice(2 * place, 2 * place + 2)) == bits(alone[index])
    assert engine.stats()["cached_tokens"]
    assert cramped.stats()["draft_steps"]
    assert engine.logprobs(batch.prompt_ids, batch.completion_ids, 0.8) == batch.logprobs


def test_a_preempted_sample_keeps_its_bits(make_engine):
    roomy, cramped = (make_engine(tiny_model(), deterministic=True, max_total_tokens=most) for most in (None, 96))
    batches = [engine.rollout([PROMPTS[0]], n=3, max_new_tokens=40, seed=0) for engine in (roomy, cramped)]
    assert cramped.stats()["preemptions"]
    assert bits(batches[0]) == bits(batches[1])


@pytest.mark.parametrize(
    ("options", "temperature"),
    [
        ({"temperature": 0.6, "top_logprobs_num": 2}, 0.6),
        ({"temperature": 0}, 1),
        ({"temperature": 0.6, "logprob_mode": "raw"}, 1),
        ({"logprob_mode": "raw", "repetition_penalty": 1.4}, 1),
    ],
)
def test_logprobs_gives_the_bits_of_every_kind_of_draw(make_engine, options, temperature):
    engine = make_engine(tiny_model(), deterministic=True)
    batch = engine.rollout(PROMPTS, max_new_tokens=8, **options)
    assert engine.logprobs(batch.prompt_ids, batch.completion_ids, temperature) == batch.logprobs


def test_other_requests_adapters_change_no_bit(make_engine):
    model = tiny_model()
    engine, names = make_engine(model, deterministic=True, dtype="bfloat16"), ["a", None, "b"]
    for seed, name in enumerate("ab"):
        engine.load_lora_adapter(name, with_adapter(model, seed))
    batch = engine.rollout(PROMPTS, lora_path=names, **SAMPLING)
    for index in random.Random(0).sample(range(3), 3):
        engine.flush_cache()
        alone = engine.rollout([PROMPTS[index]], prompt_indices=[index], lora_path=names[index], **SAMPLING)
        assert bits(alone) == bits(batch, slice(2 * index, 2 * index + 2))


def test_torch_is_left_alone(make_engine):
    make_engine(tiny_model(), deterministic=True).rollout(PROMPTS, max_new_tokens=1)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_impl": "transformers"}, "transformers' modules"),
        ({"tp_size": 4}, "two ranks"),
        ({"chunked_prefill_size": 1 << 24}, "lower chunked_prefill_size"),
    ],
)
def test_what_cannot_be_promised_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        RolloutEngine(tiny_model(), device="cpu", deterministic=True, **options)
