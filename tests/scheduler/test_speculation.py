"""Drafts change how many steps a sample takes, and nothing else."""

import numpy as np
import pytest
from serving import with_adapter
from support import assert_matches, random_prompts, tiny_model
from tiny_tokenizers import byte_level

from rollout.common.step import StepPlan
from rollout.scheduler.speculation import SpeculationPolicy

SMALL = {"vocab_size": 12, "initializer_range": 0.1}  # so few tokens that its text repeats itself
PROMPTS = random_prompts(6, 30, vocab=12)


def assert_as_plain(plain, drafting, prompts=PROMPTS, **options):
    options = {"n": 2, "max_new_tokens": 60, "seed": 3, **options}
    expected, batch = plain.rollout(prompts, **options), drafting.rollout(prompts, **options)
    assert (batch.completion_ids, batch.finish_reasons) == (expected.completion_ids, expected.finish_reasons)
    return batch


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.6, "top_k": 3}, {"stop_token_ids": [3]}])
@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("qwen3", {}, {}),
        ("mistral", {"sliding_window": 20}, {"max_total_tokens": 192}),
        ("llama", {}, {"model_impl": "transformers"}),
        ("qwen2", {}, {"tp_size": 2}),
    ],
)
def test_tokens_and_logprobs_are_those_of_plain_decoding(make_engine, family, shape, options, sampling):
    model = tiny_model(family, **SMALL, **shape)
    engine = make_engine(model, speculation="on", **options)
    batch = assert_as_plain(make_engine(model, speculation="off"), engine, **sampling)
    assert_matches(model, batch, sampling.get("temperature") or 1)
    assert engine.stats()["accepted_tokens"]


def test_a_sample_copies_a_sibling_that_has_finished(make_engine):
    engine, prompts = make_engine(tiny_model(), speculation="on"), random_prompts(9)
    engine.rollout([*random_prompts(4, seed=1), *prompts], max_new_tokens=41, prompt_indices=[5, 0], seed=1)
    before = engine.stats()["steps"]
    engine.rollout(prompts, max_new_tokens=41, seed=1)
    assert engine.stats()["steps"] - before <= 8


def test_guesses_make_use_of_the_noise(make_engine):
    """These logits are almost flat, so a draft token from the text alone would be right once in 12 times."""
    engine = make_engine(tiny_model(vocab_size=12, initializer_range=0.01), speculation="on")
    engine.rollout(PROMPTS, n=2, max_new_tokens=100, ignore_eos=True, seed=0)
    assert engine.stats()["accepted_tokens"] > 0.3 * engine.stats()["draft_steps"]


def test_up_to_the_end_of_the_context_and_into_the_prefix_cache(make_engine):
    model = tiny_model(**SMALL)
    plain, engine = (make_engine(model, speculation=mode, context_length=70) for mode in ("off", "on"))
    batch = assert_as_plain(plain, engine, temperature=0, max_new_tokens=None)
    assert_matches(model, engine.rollout([batch.prompt_ids[0] + batch.completion_ids[0][:60]], max_new_tokens=3))
    assert engine.stats()["cached_tokens"] == 64


def test_stop_strings_adapters_and_penalties(make_engine):
    model = tiny_model()
    engines = [make_engine(model, byte_level(), speculation=mode) for mode in ("off", "on")]
    for engine in engines:
        engine.load_lora_adapter("tuned", with_adapter(model))
    options = {"prompts": ["abc"], "temperature": 0, "lora_path": "tuned", "n": 1}
    [text] = assert_as_plain(*engines, **options, max_new_tokens=[[60]]).texts
    stop = next(character for character in text[len(text) // 2 :] if character.isascii())
    assert assert_as_plain(*engines, **options, stop=stop).finish_reasons == ["stop"]
    before = engines[1].stats()["draft_steps"]
    assert_as_plain(*engines, **options, presence_penalty=1)
    assert engines[1].stats()["draft_steps"] == before > 0


def time_of(drafting, tokens, rows, gain):
    """In plain steps, where a step with drafts gives `gain(tokens so far)`."""
    done = spent = 0
    while done < tokens:
        shape = drafting.shape(rows)
        num_decode_steps, width, cost = (
            (4, 1, 1) if shape is None else (drafting.num_decode_steps(shape), shape.width, shape.cost)
        )
        drawn = num_decode_steps * (1 if shape is None else gain(done))
        drafting.record(
            StepPlan(*[np.arange(rows)] * 4, rows, None, [], num_decode_steps=num_decode_steps, width=width),
            np.full(rows, drawn),
        )
        done, spent = done + drawn, spent + num_decode_steps * cost
    return spent


@pytest.mark.parametrize("rows", [1, 5, 32])
def test_by_its_own_table_of_costs_auto_drafts_only_while_that_pays(rows):
    """It tests the policy. Whether a GPU has those costs is for benchmarks/drafts.py."""
    assert time_of(SpeculationPolicy("auto", 1024), 32, rows, lambda _: 1) == 32
    assert time_of(SpeculationPolicy("auto", 1024), 2000, rows, lambda _: 1) < 2000 * 1.01
    assert time_of(SpeculationPolicy("auto", 1024), 2000, rows, lambda _: 3) < 2000 * 0.55
    assert time_of(SpeculationPolicy("auto", 1024), 2000, rows, lambda done: 3 if done > 1000 else 1) < 2000 * 0.8
    assert time_of(SpeculationPolicy("auto", 1024), 2000, rows, lambda done: 3 if done < 100 else 1) < 2000
