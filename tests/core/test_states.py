"""What generating and pushing do in each state, and the calls that move between states."""

import random

import pytest
from harness import PATIENCE, PROMPT, A, B, assert_serves, in_flight, queued, results, settled_stats
from support import assert_matches

from rollout import StateError
from weight_sync import WeightSync
from weight_sync.sources.model import ModelSource

TAGS = ("kv_cache", "weights", "cuda_graph")
PAUSE_MODES = ("abort", "retract", "in_place")


def half_write(engine):
    source = ModelSource(B)
    with engine.open_update(source.read().manifest()) as update:
        update.write(next(source.read().buckets())[:5])


def discard(engine):
    engine.release_memory_occupation(keep_weights=False)


def discard_and_resume(engine):
    discard(engine)
    engine.resume_memory_occupation()


def assert_refuses(engine, match):
    steps = settled_stats(engine)["steps"]
    for call in (
        lambda: engine.rollout([PROMPT]),
        lambda: engine.generate(input_ids=PROMPT),
        lambda: engine.generate(input_ids=PROMPT, stream=True),
        lambda: engine.logprobs([PROMPT], [[1]]),
    ):
        with pytest.raises(StateError, match=match):
            call()
    assert settled_stats(engine)["steps"] == steps


def test_a_new_engine_is_ready_and_holds_no_kv_memory(make_engine):
    engine = make_engine(A)
    assert (engine.stats()["state"], engine.stats()["bytes"]["kv_cache"], engine.weight_version) == ("ready", 0, 0)
    assert_serves(engine, A)
    assert engine.stats()["bytes"]["kv_cache"] > 0


@pytest.mark.parametrize("mode", PAUSE_MODES)
def test_paused_requests_wait_and_a_push_applies(make_engine, mode):
    engine = make_engine(A)
    engine.pause_generation(mode)
    call = queued(engine, engine.rollout, [PROMPT], max_new_tokens=4)
    assert WeightSync(B, engine).push() == 1
    stats = settled_stats(engine)
    assert (stats["state"], stats["waiting"], stats["steps"]) == ("paused", 1, 0)
    engine.continue_generation()
    assert_matches(B, call.result(PATIENCE))


@pytest.mark.parametrize("tags", [None, *([tag] for tag in TAGS)], ids=str)
def test_released_refuses_until_resumed(make_engine, tags):
    engine = make_engine(A)
    assert_serves(engine, A)
    engine.release_memory_occupation(tags)
    assert (engine.stats()["state"], engine.stats()["released"]) == ("released", sorted(tags or TAGS))
    assert_refuses(engine, "released.*resume_memory_occupation")
    engine.resume_memory_occupation(tags)
    assert_serves(engine, A)


@pytest.mark.parametrize("keep_weights", [True, False])
def test_a_push_when_released_brings_back_only_the_weights(make_engine, keep_weights):
    engine = make_engine(A)
    assert_serves(engine, A)
    engine.release_memory_occupation(keep_weights=keep_weights)
    WeightSync(B, engine).push()
    stats = engine.stats()
    assert stats["released"] == ["cuda_graph", "kv_cache"]
    assert [name for name, size in stats["bytes"].items() if size] == ["weights"]
    assert_refuses(engine, "released")
    engine.resume_memory_occupation()
    assert_serves(engine, B)


@pytest.mark.parametrize(
    ("damage", "state"), [(discard, "discarded"), (discard_and_resume, "discarded"), (half_write, "half written")]
)
def test_damaged_weights_refuse_until_a_full_update(make_engine, damage, state):
    engine = make_engine(A)
    assert_serves(engine, A)
    damage(engine)
    assert engine.stats()["state"] == f"weights {state}"
    assert_refuses(engine, f"{state}.*full update")
    for read in (engine.weights_checksum, lambda: engine.get_weights_by_name("lm_head.weight")):
        with pytest.raises(StateError, match=state):
            read()

    engine.update_weights_from_tensor({"lm_head.weight": B.lm_head.weight})
    engine.resume_memory_occupation()
    assert_refuses(engine, state)
    WeightSync(B, engine).push()
    assert_serves(engine, B)


def test_discarded_weights_may_come_back_one_tensor_at_a_time(make_engine):
    engine = make_engine(A)
    discard_and_resume(engine)
    for pair in B.state_dict().items():
        assert engine.stats()["state"] == "weights discarded"
        engine.update_weights_from_tensor([pair], weight_version=1)
    assert_serves(engine, B)


def test_a_shut_down_engine_refuses_everything_but_stats(make_engine):
    engine = make_engine(A)
    calls, _ = in_flight(engine)
    engine.shutdown()
    engine.shutdown()
    assert all(isinstance(call.exception(PATIENCE), StateError) for call in calls)
    assert engine.stats()["state"] == "shut down"
    assert not any(engine.stats()["bytes"].values())
    for call in (
        lambda: engine.rollout([PROMPT]),
        WeightSync(B, engine).push,
        engine.awake().__enter__,
        engine.release_memory_occupation,
        engine.pause_generation,
        engine.weights_checksum,
    ):
        with pytest.raises(StateError, match="shut down"):
            call()


def test_awake_nests_and_releases_only_the_kv_cache(make_engine):
    engine = make_engine(A)
    engine.release_memory_occupation()
    with engine.awake():
        with engine.awake():
            assert_serves(engine, A)
        assert_serves(engine, A)
        assert engine.stats()["cached_tokens"] > 0
    assert (engine.stats()["released"], engine.stats()["bytes"]["kv_cache"]) == (["kv_cache"], 0)

    with pytest.raises(KeyError), engine.awake():
        raise KeyError
    assert engine.stats()["released"] == ["kv_cache"]


def test_leaving_awake_waits_for_running_requests(make_engine):
    engine = make_engine(A)
    with engine.awake():
        calls, _ = in_flight(engine)
    assert engine.stats()["bytes"]["kv_cache"] == 0
    for batch in results(calls):
        assert batch.finish_reasons == ["length"]
        assert_matches(A, batch)


def test_release_is_refused_while_generating(make_engine):
    engine = make_engine(A)
    calls, _ = in_flight(engine)
    with pytest.raises(StateError, match=r"generating.*pause_generation"):
        engine.release_memory_occupation()
    for batch in results(calls):
        assert_matches(A, batch)


@pytest.mark.parametrize("tags", [None, *([tag] for tag in TAGS)], ids=str)
@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_paused_samples_survive_a_release(make_engine, mode, tags):
    engine = make_engine(A)
    calls, _ = in_flight(engine)
    engine.pause_generation(mode)
    assert engine.release_memory_occupation(tags) > 0
    engine.continue_generation()
    assert not any(call.done() for call in calls)
    engine.resume_memory_occupation()
    for batch in results(calls):
        assert_matches(A, batch)
        assert batch.completion_ids == engine.rollout(batch.prompt_ids, max_new_tokens=24, seed=0).completion_ids


@pytest.mark.parametrize("keep_weights", [True, False])
def test_a_request_that_arrives_during_a_release_is_refused(make_engine, monkeypatch, keep_weights):
    engine, calls = make_engine(A), []
    release = engine._backend.parts.copies[0].release

    def release_with_an_arrival(keep):
        monkeypatch.setattr(engine._backend.parts.copies[0], "release", release)
        calls.append(queued(engine, engine.rollout, [PROMPT]))
        return release(keep)

    monkeypatch.setattr(engine._backend.parts.copies[0], "release", release_with_an_arrival)
    engine.release_memory_occupation(keep_weights=keep_weights)
    assert isinstance(calls[0].exception(PATIENCE), StateError)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_follow_the_table_of_states(make_engine, seed):
    chance, engine = random.Random(seed), make_engine(A)
    model, released, paused, version = A, set(), False, 0  # no model: the weights are damaged
    odds = {"release": 2, "resume": 6, "pause": 1, "continue": 4, "flush": 1, "push": 3, "damage": 1, "generate": 6}
    served = 0
    for _ in range(200):
        tags = chance.choice([None, chance.sample(TAGS, chance.randint(1, 2))])
        match chance.choices(list(odds), list(odds.values())):
            case ["release"]:
                keep = chance.random() < 0.7
                held = sum(settled_stats(engine)["bytes"].values())
                assert engine.release_memory_occupation(tags, keep) == held - sum(engine.stats()["bytes"].values())
                released |= set(tags or TAGS)
                model = None if "weights" in (tags or TAGS) and not keep else model
            case ["resume"]:
                engine.resume_memory_occupation(tags)
                released -= set(tags or TAGS)
            case ["pause"]:
                engine.pause_generation(chance.choice(PAUSE_MODES))
                paused = True
            case ["continue"]:
                engine.continue_generation()
                paused = False
            case ["flush"]:
                engine.flush_cache()
            case ["push"]:
                model, version = chance.choice([A, B]), version + 1
                WeightSync(model, engine).push(in_flight=chance.choice(["wait", *PAUSE_MODES]))
                released.discard("weights")
            case ["damage"]:
                half_write(engine)
                model = None
                released.discard("weights")
            case _ if model is None or released:
                assert_refuses(engine, "full update" if model is None else "released")
            case _ if paused:
                call = queued(engine, engine.rollout, [PROMPT], rid="waits")
                engine.abort_request("waits")
                assert call.result(PATIENCE).completion_ids == [[]]
            case _:
                assert_serves(engine, model)
                served += 1
        stats = engine.stats()
        assert (set(stats["released"]), stats["paused"], stats["weight_version"]) == (released, paused, version)
    assert served > 5
    if model is None:
        WeightSync(model := B, engine).push()
    engine.continue_generation()
    with engine.awake():
        assert_serves(engine, model)
