"""After an update that goes wrong, the engine serves its old weights whole, or refuses. Never a mix."""

import math

import pytest
import torch
from harness import PATIENCE, PROMPT, A, B, assert_serves, in_flight, in_thread, results
from safetensors.torch import save_file
from support import assert_matches, tiny_model

from rollout import StateError
from weight_sync import WeightSync
from weight_sync.manifest import Manifest
from weight_sync.sources.model import ModelSource

NAME = "model.layers.1.mlp.up_proj.weight"
GOOD = B.state_dict()[NAME]


def holding(value):
    tensor = GOOD.clone()
    tensor[-1, -1] = value
    return tensor


def without(name):
    return {key: tensor for key, tensor in B.state_dict().items() if key != name}


FAULTS = {
    "misspelt": (NAME.replace("up_", "upp_"), GOOD),
    "transposed": (NAME, GOOD.T.contiguous()),
    "broadcastable": (NAME, GOOD[:1].clone()),
    "nan": (NAME, holding(math.nan)),
    "infinite": (NAME, holding(-math.inf)),
    "integers": (NAME, GOOD.long()),
}


def assert_untouched(engine):
    assert engine.weight_version == 0
    assert_serves(engine, A)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_tensor_is_named_and_nothing_is_written(make_engine, tmp_path, fault):
    engine, (name, tensor) = make_engine(A), FAULTS[fault]
    tensors = {**without(NAME), name: tensor}
    with pytest.raises(ValueError, match=name):
        engine.update_weights_from_tensor(tensors)
    B.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        engine.update_weights_from_disk(tmp_path)
    assert_untouched(engine)


def test_a_value_that_overflows_the_engines_dtype(make_engine):
    engine = make_engine(A, dtype="float16")
    checksum = engine.weights_checksum()
    with pytest.raises(ValueError, match=f"{NAME}.*too large"):
        engine.update_weights_from_tensor({**B.state_dict(), NAME: holding(1e5)})
    assert engine.weights_checksum() == checksum


@pytest.mark.parametrize("name", [NAME, "lm_head.weight"])
def test_a_full_update_that_lacks_a_tensor(make_engine, tmp_path, name):
    engine = make_engine(A)
    B.config.save_pretrained(tmp_path)
    save_file(without(name), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        engine.update_weights_from_disk(tmp_path)
    assert_untouched(engine)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [({"num_hidden_layers": 1}, "layers.1"), ({"num_hidden_layers": 3}, "layers.2"), ({"vocab_size": 321}, "321")],
)
def test_a_push_of_another_shape_of_model(make_engine, overrides, named):
    engine = make_engine(A)
    with pytest.raises(ValueError, match=named):
        WeightSync(tiny_model(**overrides), engine).push()
    assert_untouched(engine)


def test_a_checkpoint_with_the_same_shapes_and_another_function(make_engine, tmp_path):
    engine = make_engine(A)
    tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 50.0}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="rope"):
        engine.update_weights_from_disk(tmp_path)
    assert_untouched(engine)


def test_a_head_that_contradicts_the_tie(make_engine):
    tied = tiny_model(tie_word_embeddings=True)
    engine = make_engine(tied)
    with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
        engine.update_weights_from_tensor(B.state_dict())
    assert_serves(engine, tied)


@pytest.mark.parametrize("mode", ["abort", "retract"])
def test_a_refused_push_disturbs_no_running_sample(make_engine, mode):
    engine, broken = make_engine(A), tiny_model(seed=1)
    broken.get_parameter(NAME).data[0, 0] = math.nan
    calls, gate = in_flight(engine)
    with pytest.raises(ValueError, match=NAME):
        WeightSync(broken, engine).push(in_flight=mode)
    gate.open()
    for batch in results(calls):
        assert batch.finish_reasons == ["length"]
        assert_matches(A, batch)


def stop_half_way(engine, tensors, in_flight="wait"):
    source = ModelSource(B)
    with pytest.raises(ConnectionError), engine.open_update(source.read().manifest(), in_flight) as update:  # noqa: PT012
        for pair in next(source.read().buckets())[:tensors]:
            update.write([pair])
        raise ConnectionError


def test_a_sender_that_stops_after_its_manifest(make_engine):
    engine = make_engine(A)
    stop_half_way(engine, tensors=0)
    assert_untouched(engine)


def test_a_commit_before_the_last_tensor(make_engine):
    engine = make_engine(A)
    with engine.open_update(ModelSource(B).read().manifest()) as update:
        update.write(list(without(NAME).items()))
        with pytest.raises(ValueError, match=NAME):
            update.commit()
    assert (engine.stats()["state"], engine.weight_version) == ("weights half written", 0)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_sender_that_stops_half_way_fails_running_requests(make_engine, mode):
    engine = make_engine(A)
    calls, _ = in_flight(engine)
    stop_half_way(engine, tensors=5, in_flight=mode)
    for call in calls:
        with pytest.raises(StateError, match="half written"):
            call.result(PATIENCE)
    WeightSync(B, engine).push()
    assert_serves(engine, B)


def test_paused_requests_outlast_a_sender_that_stops_half_way(make_engine):
    engine = make_engine(A)
    calls, _ = in_flight(engine)
    engine.pause_generation("in_place")
    stop_half_way(engine, tensors=5)
    with pytest.raises(StateError, match="half written"):
        engine.continue_generation()
    WeightSync(A, engine).push()
    engine.continue_generation()
    for batch in results(calls):
        assert set(batch.weight_versions[0]) == {0, 1}
        assert_matches(A, batch)


def test_an_update_is_dead_once_its_block_has_ended(make_engine):
    engine = make_engine(A)
    with engine.open_update(Manifest({NAME: GOOD.shape}, full=False)) as update:
        pass
    for call in (lambda: update.write([(NAME, GOOD)]), update.commit):
        with pytest.raises(StateError):
            call()
    assert_untouched(engine)


def test_calls_inside_an_open_update_are_refused(make_engine):
    engine = make_engine(A)
    calls, _ = in_flight(engine)

    def nest():
        with engine.open_update(Manifest({NAME: GOOD.shape}, full=False), "in_place"):
            for call in (lambda: engine.rollout([PROMPT]), lambda: engine.update_weights_from_tensor({NAME: GOOD})):
                with pytest.raises(StateError, match="open in this thread"):
                    call()

    try:
        in_thread(nest).result(PATIENCE)
    except TimeoutError:
        engine._backend.loop.close()  # lets the stuck thread go
        raise
    for batch in results(calls):
        assert_matches(A, batch)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"named_tensors": {}}, "empty"),
        ({"named_tensors": [(NAME, GOOD), (NAME, GOOD)]}, "twice"),
        ({"named_tensors": {NAME: GOOD.numpy()}}, NAME),
        ({"named_tensors": {NAME: torch.empty_like(GOOD, device="meta")}}, NAME),
        ({"weight_version": -1}, "version"),
        ({"in_flight": "later"}, "in_flight"),
    ],
)
def test_bad_arguments(make_engine, arguments, named):
    engine = make_engine(A)
    with pytest.raises(ValueError, match=named):
        engine.update_weights_from_tensor(**{"named_tensors": {NAME: GOOD}, **arguments})
    assert_untouched(engine)
