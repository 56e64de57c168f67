"""Which samples repeat, and which differ."""

import asyncio
import json

import pytest
from support import random_prompts, tiny_model
from tiny_tokenizers import byte_level

MODEL = tiny_model(num_hidden_layers=1)
[PROMPT] = random_prompts(6)


def draw(engine, **options):
    """Two equal prompts, eight samples each."""
    return list(map(tuple, engine.rollout([PROMPT, PROMPT], n=8, max_new_tokens=8, **options).completion_ids))


def all_differ(*batches):
    samples = [sample for batch in batches for sample in batch]
    return len(set(samples)) == len(samples)


@pytest.mark.parametrize("seed", [0, -1, 2**70, [4, 4]], ids=str)
def test_seeded_samples_differ_and_repeat(make_engine, seed):
    engine = make_engine(MODEL)
    first = draw(engine, seed=seed)
    assert all_differ(first, draw(engine, seed=1))
    assert draw(engine, seed=seed) == draw(make_engine(MODEL, random_seed=5), seed=seed) == first


def test_only_the_prompts_with_a_seed_repeat(make_engine):
    engine = make_engine(MODEL)
    first, second = draw(engine, seed=[None, 3]), draw(engine, seed=[None, 3])
    assert all_differ(first, second[:8])
    assert first[8:] == second[8:]


def test_without_a_seed_steps_and_engines_differ(make_engine):
    engine, other = (make_engine(MODEL, random_seed=None) for _ in range(2))
    assert all_differ(draw(engine), draw(engine), draw(other))


def test_random_seed_repeats_a_run_while_its_ranks_and_steps_differ(make_engine, monkeypatch):
    def run(rank):
        monkeypatch.setenv("RANK", str(rank))
        engine = make_engine(MODEL, random_seed=0)
        return draw(engine) + draw(engine)

    first = run(0)
    assert all_differ(first, run(1))
    assert run(0) == first


def test_state_dict_continues_a_run(make_engine):
    engine, restarted = (make_engine(MODEL, random_seed=None) for _ in range(2))
    draw(engine)
    restarted.load_state_dict(json.loads(json.dumps(engine.state_dict())))
    assert [draw(restarted), draw(restarted)] == [draw(engine), draw(engine)]


@pytest.mark.parametrize("state", [None, {}, {"random_seed": 1, "calls": -1}, {"random_seed": 1, "calls": 1, "x": 1}])
def test_a_foreign_state_is_refused_whole(make_engine, state):
    engine = make_engine(MODEL)
    before = engine.state_dict()
    with pytest.raises(ValueError, match="state"):
        engine.load_state_dict(state)
    assert engine.state_dict() == before


def test_generate_without_a_seed_never_repeats(make_engine):
    engine, params = make_engine(MODEL), {"n": 4, "max_new_tokens": 8}
    calls = [engine.generate(input_ids=[PROMPT, PROMPT], sampling_params=params) for _ in range(2)]
    assert all_differ(*([tuple(reply["output_ids"]) for reply in replies] for replies in calls))


def test_generate_replays_a_sample_or_its_group_from_the_reported_seed(make_engine):
    engine = make_engine(MODEL)
    batch = engine.rollout([PROMPT], n=4, max_new_tokens=8)
    assert batch.seeds == [(batch.seeds[0] + k * 0x9E3779B97F4A7C15) % 2**64 for k in range(4)]
    group = engine.generate(None, {"n": 4, "sampling_seed": batch.seeds[0], "max_new_tokens": 8}, PROMPT)
    assert [reply["output_ids"] for reply in group] == batch.completion_ids
    alone = engine.generate(None, {"seed": batch.seeds[3], "max_new_tokens": 8}, PROMPT)
    assert alone["output_ids"] == batch.completion_ids[3]


def test_a_sample_does_not_depend_on_its_batch_mates(make_engine):
    settings = [
        {},
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 9},
        {"top_p": 0.8, "min_p": 0.05, "return_candidates": True},
        {"repetition_penalty": 1.5, "frequency_penalty": 1},
        {"min_new_tokens": 20, "logit_bias": {9: 4}, "logprob_mode": "raw"},
        {"regex": "[a-z ]{30}"},
        {"stop": "e"},
    ]
    params = [{**setting, "seed": index, "max_new_tokens": 30} for index, setting in enumerate(settings)]
    prompts = [PROMPT, PROMPT, *random_prompts(3, 14, 15, 16, 17, 40)]
    engine, crowded = make_engine(MODEL, byte_level()), make_engine(MODEL, byte_level(), max_total_tokens=128)
    alone = [engine.generate(None, *pair)["output_ids"] for pair in zip(params, prompts, strict=True)]
    assert [reply["output_ids"] for reply in engine.generate(None, params, prompts)] == alone
    assert [reply["output_ids"] for reply in crowded.generate(None, params[::-1], prompts[::-1])] == alone[::-1]
    assert crowded.stats()["preemptions"]


def test_async_calls_take_their_seeds_in_order_however_long_each_is_read(make_engine):
    prompts = [random_prompts(*[400] * 60), random_prompts(3)]  # the first call is read on another thread

    async def together(engine):
        return await asyncio.gather(*(engine.async_rollout(each, max_new_tokens=3) for each in prompts))

    one_by_one = make_engine(model := tiny_model())
    expected = [one_by_one.rollout(each, max_new_tokens=3).completion_ids for each in prompts]
    assert [batch.completion_ids for batch in asyncio.run(together(make_engine(model)))] == expected
