"""Groups as they finish, calls that stop early, and going on with what is left."""

import asyncio
import dataclasses
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from core.harness import A, B, settled_stats
from serving import with_adapter
from support import assert_matches, random_prompts, reference_logprobs, tiny_model
from tiny_tokenizers import EOS, byte_level
from vision_models import never_drawn, picture, placeholder, tiny_processor, tiny_vision_model

from rollout import Rollouts
from rollout.common.request import Sample
from weight_sync import WeightSync

PROMPTS = random_prompts(20, 5, 9, vocab=250)
CALL = {"n": 2, "max_new_tokens": [[60, 8], [3, 6], [30, 35]], "seed": 4}


def assert_same_rows(batch, expected):
    for name in ("prompt_ids", "completion_ids", "seeds", "finish_reasons", "prompt_indices", "candidates"):
        assert getattr(batch, name) == getattr(expected, name), name
    for name in ("logprobs", "entropies"):
        for ours, theirs in zip(getattr(batch, name) or (), getattr(expected, name) or (), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("replicas", [1, 2])
def test_groups_come_as_they_finish(make_engine, replicas):
    engine = make_engine(A, byte_level(), dp_size=replicas)
    whole, groups = engine.rollout(PROMPTS, **CALL), list(engine.iter_rollouts(PROMPTS, **CALL))
    assert replicas > 1 or [group.prompt_indices for group in groups] == [[1, 1], [2, 2], [0, 0]]
    joined = Rollouts.concat(sorted(groups, key=lambda group: group.prompt_indices))
    assert_same_rows(joined, whole)
    assert joined.texts == whole.texts


def test_the_rest_generate_meanwhile_and_stop_if_nobody_reads(make_engine):
    engine = make_engine(A)
    groups = engine.iter_rollouts(PROMPTS[:2], max_new_tokens=[490, 2])
    assert next(groups).prompt_indices == [1]
    assert engine.stats()["running"] == 1
    del groups
    assert settled_stats(engine)["running"] == 0
    assert engine.stats()["generated_tokens"] < 490


def test_in_an_event_loop(make_engine):
    async def main(engine):
        groups = [group async for group in await engine.async_iter_rollouts(PROMPTS, finish_groups=1, **CALL)]
        return await engine.async_continue_rollout(Rollouts.concat(sorted(groups, key=lambda g: g.prompt_indices)))

    engine = make_engine(A)
    assert_same_rows(asyncio.run(main(engine)), engine.rollout(PROMPTS, **CALL))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 1.0, "min_new_tokens": 3},
        {"regex": "([a-f]{3},)+", "temperature": 2.0},
        {"top_k": 5, "return_candidates": True, "return_entropy": True, "top_logprobs_num": 2},
        {"lora_path": ["tuned", None, "tuned"]},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_a_call_that_stops_early_and_goes_on_is_the_whole_call(make_engine, options):
    model = tiny_model(eos_token_id=EOS)
    engine = make_engine(model, byte_level())
    engine.load_lora_adapter("tuned", with_adapter(model))
    options = {**CALL, **options, "logit_bias": {EOS: -30}}
    whole, batch = engine.rollout(PROMPTS, **options), engine.rollout(PROMPTS, finish_groups=1, **options)
    complete, unfinished = batch.split()
    assert (complete.prompt_indices, unfinished.prompt_indices) == ([1, 1], [0, 0, 2, 2])
    assert {0, 4, 5} <= set(batch.aborted_rows)
    assert 6 <= len(batch.completion_ids[0]) < 30

    engine.release_memory_occupation()
    with engine.awake():
        batch = engine.continue_rollout(pickle.loads(pickle.dumps(batch)), finish_groups=1)
        assert batch.aborted_rows == [0]
        batch = engine.continue_rollout(batch)
        assert engine.continue_rollout(batch) == batch
    assert_same_rows(batch, whole)
    assert (batch.texts, batch.remainders) == (whole.texts, None)


def test_each_token_keeps_the_version_and_logprob_of_its_own_weights(make_engine):
    engine = make_engine(A)
    first = engine.rollout(PROMPTS, finish_groups=1, **CALL)
    before = pickle.dumps(first)
    engine.release_memory_occupation(keep_weights=False)
    WeightSync(B, engine).push()
    with engine.awake():
        batch = engine.continue_rollout(first)
    assert pickle.dumps(first) == before
    assert [len(ids) for ids in batch.completion_ids] == [60, 8, 3, 6, 30, 35]
    for row, (prompt, ids) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
        old = len(first.completion_ids[row])
        assert batch.weight_versions[row] == [0] * old + [1] * (len(ids) - old)
        assert batch.logprobs[row][:old] == first.logprobs[row]
        assert batch.logprobs[row][old:] == pytest.approx(reference_logprobs(B, prompt, ids)[old:].tolist(), abs=1e-4)


def test_a_stop_string_that_straddles_the_pause(make_engine):
    def recite(logits, rows):
        text = byte_level().convert_tokens_to_ids(list("ab</answer>" + "x" * 60))
        for line, row in zip(logits, rows, strict=True):
            line[text[len(row["output_ids"])]] = 1e4
        return logits

    engine = make_engine(A, byte_level())
    batch = engine.rollout(
        ["q", "r"], max_new_tokens=[50, 5], stop="</answer>", finish_groups=1, custom_logit_processor=recite
    )
    assert 3 < len(batch.completion_ids[0]) < 11
    batch = engine.continue_rollout(batch)
    assert (batch.finish_reasons[0], batch.texts[0], len(batch.completion_ids[0])) == ("stop", "ab", 11)


def test_samples_that_never_started_and_those_of_an_abort(make_engine):
    engine = make_engine(A, max_running_requests=2)
    batch = engine.rollout(PROMPTS, n=2, max_new_tokens=5, seed=0, finish_groups=1)
    assert batch.completion_ids[4:] == [[], []]
    assert_same_rows(engine.continue_rollout(batch), engine.rollout(PROMPTS, n=2, max_new_tokens=5, seed=0))
    engine.abort_request("early", within=10)
    assert_matches(A, engine.continue_rollout(engine.rollout(PROMPTS, max_new_tokens=5, rid="early")))


def test_experts_and_images_go_on_too(make_engine):
    engine = make_engine(tiny_model("mixtral", num_local_experts=4))
    whole, part = (engine.rollout(PROMPTS, return_routed_experts=True, finish_groups=k, **CALL) for k in (None, 1))
    for ours, theirs in zip(engine.continue_rollout(part).routed_experts, whole.routed_experts, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    part.routed_experts[0] = part.routed_experts[0][:, :1]
    with pytest.raises(ValueError, match="routed_experts of row 0 have the shape"):
        engine.continue_rollout(part)

    model = tiny_vision_model("qwen3_vl")
    engine, prompts = make_engine(model, tiny_processor("qwen3_vl")), [f"w20 {placeholder('qwen3_vl')} w21"] * 3
    options = {**CALL, **never_drawn(model), "image_data": [picture(40, 24, seed) for seed in range(3)]}
    whole, part = engine.rollout(prompts, **options), engine.rollout(prompts, finish_groups=1, **options)
    options["image_data"][0].paste("red", (0, 0, 40, 24))  # the caller's own objects are its to change
    options["logit_bias"][30] = 100
    engine.flush_cache()
    assert_same_rows(engine.continue_rollout(part), whole)


@pytest.mark.parametrize("array", [list, np.array, torch.tensor])
def test_leftovers_of_two_calls_with_one_prompt_keep_their_own_options(make_engine, array):
    engine, call = make_engine(A), {"n": 2, "max_new_tokens": 6, "seed": 0}
    [ids, _] = engine.rollout(PROMPTS[:1], **call).completion_ids
    calls, left = [{**call, "stop_token_ids": array([ids[at], 255])} for at in (1, 3)], []
    for options in calls:
        engine.abort_request("early", within=10)
        left.append(engine.rollout(PROMPTS[:1], rid="early", **options))
    expected = Rollouts.concat([engine.rollout(PROMPTS[:1], **options) for options in calls])
    assert [len(row) for row in expected.completion_ids[::2]] == [2, 4]
    assert_same_rows(engine.continue_rollout(Rollouts.concat(left)), expected)


def test_leftovers_do_not_keep_the_batches_that_they_were_in(make_engine):
    engine = make_engine(A, byte_level())
    batch = engine.rollout(PROMPTS, finish_groups=1, **CALL)
    gone, left = weakref.ref(batch), Rollouts.concat([batch.split()[1]])
    del batch
    assert (gone(), len(left.texts)) == (None, 4)


def live_samples(engine):
    settled_stats(engine)
    return sum(type(each) is Sample for each in gc.get_objects())


@pytest.mark.parametrize(
    ("call", "kept"),
    [
        (lambda engine: engine.rollout(PROMPTS, stop=["zz"], return_entropy=True, **CALL).completion_ids, 0),
        (lambda engine: asyncio.run(engine.async_rollout(PROMPTS, **CALL)).completion_ids, 0),
        (lambda engine: engine.logprobs(PROMPTS, PROMPTS), 0),
        (lambda engine: engine.generate(input_ids=PROMPTS, sampling_params={"max_new_tokens": 3}), 0),
        (lambda engine: [*engine.generate(input_ids=PROMPTS, sampling_params={"max_new_tokens": 3}, stream=True)], 0),
        (lambda engine: engine.rollout(PROMPTS, finish_groups=1, **CALL).split()[1], 4),
    ],
    ids=["rollout", "async", "logprobs", "generate", "stream", "leftovers"],
)
def test_samples_go_without_the_garbage_collector(make_engine, request, call, kept):
    engine = make_engine(A, byte_level())
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = live_samples(engine)
    result = call(engine)
    assert len(result)
    assert live_samples(engine) - before == kept


def test_bad_input(make_engine):
    engine = make_engine(A)
    batch = engine.rollout(PROMPTS, finish_groups=1, **CALL)
    assert not engine.rollout(PROMPTS, finish_groups=4, **CALL).aborted_rows
    for call, message in [
        (lambda: engine.rollout(PROMPTS, finish_groups=0), "finish_groups must be at least 1"),
        (lambda: engine.generate(None, {"finish_groups": 1}, PROMPTS), "cannot be given here"),
        (lambda: engine.continue_rollout([batch]), "not a list"),
        (lambda: engine.continue_rollout(dataclasses.replace(batch, remainders=None)), "do not say how"),
        (lambda: engine.continue_rollout(dataclasses.replace(batch, logprobs=[[]] * 6)), "logprobs has 0 entries"),
        (lambda: make_engine(A, context_length=32).continue_rollout(batch), "exceed the context length"),
        (lambda: batch.select([6]), "none is 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
