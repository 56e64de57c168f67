"""Replicas behind one engine: where work goes, and that no replica is left behind."""

import threading

import pytest
import torch
from core.harness import PATIENCE, PROMPT, A, B, assert_serves, in_thread, settled_stats, wait_until
from serving import with_adapter
from support import assert_matches, random_prompts

from rollout import OutOfMemoryError, StateError
from weight_sync import WeightSync

PROMPTS = random_prompts(20, 35, 50, 8)


def each(engine, counter):
    return [replica[counter] for replica in settled_stats(engine)["replicas"]]


@pytest.mark.parametrize("options", [{}, {"tp_size": 2}, {"model_impl": "transformers"}], ids=str)
def test_replicas_match_one_engine_before_and_after_a_push(make_engine, options):
    one, many = make_engine(A), make_engine(A, dp_size=2, **options)
    for model in (A, B):
        WeightSync(model, [one, many]).push()
        before = each(many, "generated_tokens")
        expected, batch = (engine.rollout(PROMPTS, n=3, max_new_tokens=10, seed=2) for engine in (one, many))
        assert (batch.completion_ids, batch.weight_versions) == (expected.completion_ids, expected.weight_versions)
        assert_matches(model, batch)
        assert all(now > then for now, then in zip(each(many, "generated_tokens"), before, strict=True))


def test_a_group_stays_together_even_if_its_prompt_is_repeated(make_engine):
    engine = make_engine(A, dp_size=2)
    engine.rollout([PROMPTS[0], PROMPTS[1]] * 3, n=2, max_new_tokens=2)
    assert sorted(each(engine, "prefilled_tokens")) == [20, 35]


def test_a_later_turn_goes_to_its_prefix(make_engine):
    engine, prompts = make_engine(A, dp_size=3), random_prompts(*[30] * 6)
    first = engine.rollout(prompts, max_new_tokens=20)
    turns = [[*prompt, *answer, 1, 2] for prompt, answer in zip(prompts, first.completion_ids, strict=True)]
    engine.rollout(turns[::-1], max_new_tokens=2)
    assert each(engine, "cached_tokens") == [2 * 48] * 3


def test_a_common_prefix_does_not_draw_everything_to_one_replica(make_engine):
    engine = make_engine(A, dp_size=2)
    engine.rollout([PROMPT], max_new_tokens=1)
    engine.rollout([[*PROMPT, index] for index in range(12)], n=4, max_new_tokens=4)
    assert min(each(engine, "generated_tokens")) >= 4 * 4 * 4


def test_a_long_sample_does_not_hold_up_what_was_promised_to_its_replica(make_engine):
    engine, go = make_engine(A, dp_size=2, max_running_requests=1), threading.Event()

    def stall(logits, _):
        go.wait(PATIENCE)
        return logits

    slow = in_thread(engine.rollout, [PROMPT], max_new_tokens=2, custom_logit_processor=stall)
    wait_until(lambda: engine.stats()["running"] == 1)
    assert_matches(A, engine.rollout(PROMPTS * 2, max_new_tokens=[1, 2, 3, 4] * 2))
    assert not slow.done()
    go.set()
    assert len(slow.result(PATIENCE)) == 1


def test_a_failure_on_one_replica_stops_the_calls_samples_on_the_other(make_engine):
    engine = make_engine(A, dp_size=2)

    def refuse_the_first(logits, rows):
        if rows[0]["prompt_ids"] == PROMPTS[0]:
            raise KeyError("no")
        return logits

    with pytest.raises(KeyError):
        engine.rollout(PROMPTS[:2], max_new_tokens=400, custom_logit_processor=refuse_the_first)
    stats = settled_stats(engine)
    assert (stats["running"], stats["pages"]["held"]) == (0, 0)
    assert stats["generated_tokens"] < 400


def test_an_abort_reaches_the_groups_that_no_replica_has_taken(make_engine):
    engine = make_engine(A, dp_size=2)
    engine.pause_generation("in_place")
    call = in_thread(engine.rollout, PROMPTS, n=2)
    wait_until(lambda: engine.stats()["waiting"] == 8)
    engine.abort_request(abort_all=True)
    assert call.result(PATIENCE).finish_reasons == ["abort"] * 8


def test_a_push_that_fails_on_one_replica_leaves_none_serving(make_engine, monkeypatch):
    engine = make_engine(A, dp_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(engine._backend.parts.copies[1], "write", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            WeightSync(B, engine).push()
    with pytest.raises(StateError, match="half written"):
        engine.rollout(PROMPTS, max_new_tokens=1)
    WeightSync(B, engine).push()
    assert_matches(B, engine.rollout(PROMPTS, max_new_tokens=2))


def test_adapters_and_releases_reach_every_replica(make_engine, monkeypatch):
    engine, tuned = make_engine(A, dp_size=2), with_adapter(A)
    engine.load_lora_adapter("tuned", tuned)
    engine.rollout(PROMPTS, max_new_tokens=2)
    engine.release_memory_occupation()
    with monkeypatch.context() as patch:
        patch.setattr(engine._backend.parts.copies[1]._region, "_map", lambda *_: False)
        with pytest.raises(OutOfMemoryError):
            engine.resume_memory_occupation()
    assert not any(engine.stats()["bytes"].values())
    with engine.awake():
        assert_matches(tuned, engine.rollout(PROMPTS, max_new_tokens=4, lora_path="tuned"))
        assert_serves(engine, A)


def test_a_discard_that_fails_on_one_replica_leaves_none_serving(make_engine, monkeypatch):
    engine = make_engine(A, dp_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(engine._backend.parts.copies[1].adapters, "park", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.release_memory_occupation(keep_weights=False)
    with pytest.raises(StateError, match="discarded"):
        engine.rollout(PROMPTS, max_new_tokens=1)


def test_an_adapter_reaches_all_replicas_or_none(make_engine, monkeypatch):
    engine, tuned = make_engine(A, dp_size=2), with_adapter(A)
    with monkeypatch.context() as patch:
        allocate = engine._backend.parts.copies[1].adapters.allocate

        def failing(*arguments):
            staged = allocate(*arguments)
            staged.prepare = lambda: 1 / 0
            return staged

        patch.setattr(engine._backend.parts.copies[1].adapters, "allocate", failing)
        with pytest.raises(ZeroDivisionError):
            engine.load_lora_adapter("lost", tuned)
    engine.load_lora_adapter("tuned", tuned)
    assert engine.stats()["adapters"] == ["tuned"]
    assert_matches(tuned, engine.rollout(PROMPTS, max_new_tokens=4, lora_path="tuned"))


def test_streams_from_several_replicas_end_whole(make_engine):
    engine = make_engine(A, dp_size=3)
    chunks = list(engine.generate(input_ids=PROMPTS, sampling_params={"max_new_tokens": 9, "n": 2}, stream=True))
    ends = [chunk for chunk in chunks if chunk["meta_info"]["finish_reason"]]
    assert sorted(chunk["index"] for chunk in ends) == list(range(8))
    assert torch.tensor([chunk["output_ids"] for chunk in ends]).shape == (8, 9)
