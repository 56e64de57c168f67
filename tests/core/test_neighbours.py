"""An engine beside pickle, `datasets` and forks."""

import copy
import pickle
from functools import partial

import datasets
import dill
import psutil
import pytest
from caps import in_child, memory_cap
from harness import PROMPT, A, B, assert_serves, in_flight, results

from rollout import StateError
from weight_sync import WeightSync
from weight_sync.sources.model import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.mark.parametrize("dump", [pickle.dumps, dill.dumps, copy.deepcopy, copy.copy])
def test_pickling_is_refused_at_once(make_engine, dump):
    engine = make_engine(A)
    for thing in (engine, WeightSync(A, engine)):
        with memory_cap(1 << 28), pytest.raises(TypeError, match="cannot be pickled or copied"):
            dump(thing)
    assert_serves(engine, A)


def test_datasets_takes_no_completion_from_its_cache_and_nothing_grows(make_engine, tmp_path):
    datasets.Dataset.from_dict({"ids": [PROMPT]}).save_to_disk(tmp_path / "prompts")
    engine = make_engine(A)

    def versions():
        def complete(row):
            return {"versions": engine.rollout([row["ids"]], max_new_tokens=1).weight_versions[0]}

        return datasets.load_from_disk(tmp_path / "prompts").map(complete)[0]["versions"]

    before = psutil.Process().memory_info().rss
    assert versions() == [0]
    WeightSync(B, engine).push()
    assert versions() == [1]
    assert psutil.Process().memory_info().rss - before < 300 << 20


def test_a_child_that_is_forked_while_every_lock_is_held_gets_errors(make_engine):
    engine = make_engine(A, device="cpu")
    calls = [
        partial(engine.rollout, [PROMPT]),
        partial(engine.generate, input_ids=PROMPT, stream=True),
        partial(engine.logprobs, [PROMPT], [[1]]),
        partial(engine.update_weights_from_tensor, B.state_dict()),
        engine.release_memory_occupation,
        engine.weights_checksum,
        engine.awake,
        engine.stats,
        WeightSync(B, engine).push,
    ]
    running, _ = in_flight(engine)
    with engine.open_update(ModelSource(A).read().manifest(), "in_place"), engine._backend.loop._lock:
        for call in calls:
            assert in_child(call, seconds=10).startswith(StateError.__name__)
        assert in_child(engine.shutdown, seconds=10) == "None"
    assert [len(batch.completion_ids[0]) for batch in results(running)] == [24, 24]
    assert_serves(engine, A)


def test_a_child_holds_none_of_the_engines_memory(make_engine):
    """Or each page that the engine writes or frees would live on in every DataLoader worker."""
    engine = make_engine(A, device="cpu")
    embedding = engine._backend.parts.copies[0].read("model.embed_tokens.weight")
    assert embedding.any()
    assert in_child(lambda: bool(embedding.any())) == "False"
