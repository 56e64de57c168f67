"""Giving memory back, and living with what the trainer has left."""

import psutil
import pytest
from harness import PROMPT, A, B, assert_serves, settled_stats
from support import assert_matches, random_prompts, tiny_model

from rollout import OutOfMemoryError
from rollout.memory.host import HostRegion
from rollout.runner import cache
from weight_sync import WeightSync

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # layers, keys and values, heads, tokens, head size, fp32


def private_bytes():
    """Parked weights are in a file's pages, which the system can take back."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def leave_free(monkeypatch, engine, size):
    """From now on the host has `size` bytes, less whatever more the engine maps."""
    total = size + sum(engine.stats()["bytes"].values())
    monkeypatch.setattr(HostRegion, "available", lambda *_: total - sum(engine.stats()["bytes"].values()))


@pytest.mark.parametrize("tied", [False, True])
def test_pushed_weights_survive_releases(make_engine, tied):
    engine, pushed = make_engine(A), tiny_model(seed=1, tie_word_embeddings=tied)
    assert_serves(engine, A)
    WeightSync(pushed, engine).push()
    checksum = engine.weights_checksum()
    for _ in range(3):
        assert engine.release_memory_occupation() > 0
        assert engine.release_memory_occupation() == 0
        assert not any(engine.stats()["bytes"].values())
        assert engine.weights_checksum() == checksum
        engine.resume_memory_occupation()
        engine.resume_memory_occupation()
        assert_serves(engine, pushed)


@pytest.mark.parametrize(("tag", "cached"), [("kv_cache", 0), ("weights", 32), ("cuda_graph", 32)])
def test_the_prefix_cache_goes_with_its_memory_and_no_sooner(make_engine, tag, cached):
    engine = make_engine(A)
    assert_serves(engine, A)
    engine.release_memory_occupation([tag])
    engine.resume_memory_occupation([tag])
    assert_serves(engine, A)
    assert engine.stats()["cached_tokens"] == cached


def test_a_partial_update_lands_on_parked_weights(make_engine):
    engine, mixed = make_engine(A), tiny_model()
    mixed.lm_head = B.lm_head
    engine.release_memory_occupation()
    engine.update_weights_from_tensor({"lm_head.weight": B.lm_head.weight})
    with engine.awake():
        assert_serves(engine, mixed)


@pytest.mark.parametrize(("tag", "keep_weights"), [("kv_cache", True), ("weights", True), ("weights", False)])
def test_the_bytes_reported_are_free_when_release_returns(make_engine, tag, keep_weights):
    model = tiny_model(intermediate_size=16384)
    engine = make_engine(model, device="cpu", chunked_prefill_size=32)
    assert_serves(engine, model)
    settled_stats(engine)
    before = private_bytes()
    freed = engine.release_memory_occupation([tag], keep_weights)
    assert freed > 16 << 20
    assert before - private_bytes() > 0.9 * freed


def test_resuming_into_less_memory_gives_a_smaller_pool(make_engine, monkeypatch):
    engine, prompts = make_engine(A, device="cpu"), random_prompts(*[20] * 8)
    with engine.awake():
        roomy = engine.rollout(prompts, max_new_tokens=40, seed=0)
        assert engine.stats()["preemptions"] == 0
    with engine.awake():
        leave_free(monkeypatch, engine, cache._HEADROOM + 12 * PAGE_BYTES)
        tight = engine.rollout(prompts, max_new_tokens=40, seed=0)
        assert engine.stats()["pages"]["total"] == 12
        assert engine.stats()["preemptions"] > 0
    assert tight.completion_ids == roomy.completion_ids
    assert_matches(A, tight)


@pytest.mark.parametrize("pages", [0, 2, 3], ids=["nothing", "part of the prompt", "only the prompt"])
def test_a_request_that_cannot_fit_gets_the_sizes_and_can_be_repeated(make_engine, monkeypatch, pages):
    engine = make_engine(A, device="cpu")
    with engine.awake(), monkeypatch.context() as patch:
        leave_free(patch, engine, cache._HEADROOM + pages * PAGE_BYTES)
        with pytest.raises(OutOfMemoryError, match=r"needs 0\.0\d MiB .* has 1\.00 GiB free"):
            engine.rollout([PROMPT], n=2, max_new_tokens=30)
        stats = settled_stats(engine)
        assert (stats["state"], stats["waiting"], stats["pages"]["held"]) == ("ready", 0, 0)
        patch.undo()
        assert_serves(engine, A)


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_resume_that_cannot_fit_maps_nothing_and_can_be_repeated(make_engine, monkeypatch, share):
    engine = make_engine(A, device="cpu")
    assert_serves(engine, A)
    sizes = engine.stats()["bytes"]
    engine.release_memory_occupation()
    with monkeypatch.context() as patch:
        leave_free(patch, engine, int(share * (sizes["weights"] + sizes["workspace"])))
        with pytest.raises(OutOfMemoryError, match=r"MiB are needed .* MiB free"):
            engine.resume_memory_occupation()
        with pytest.raises(OutOfMemoryError), engine.awake():
            pass
    assert not any(engine.stats()["bytes"].values())
    with engine.awake():
        assert_serves(engine, A)
    assert engine.stats()["released"] == ["kv_cache"]


def test_a_first_request_without_room_for_the_workspace_can_be_repeated(make_engine, monkeypatch):
    engine = make_engine(A, device="cpu")
    with monkeypatch.context() as patch:
        leave_free(patch, engine, 0)
        with pytest.raises(OutOfMemoryError, match="workspace"):
            engine.rollout([PROMPT])
    assert_serves(engine, A)


def test_a_push_without_room_for_the_weights_changes_nothing(make_engine, monkeypatch):
    engine = make_engine(A, device="cpu")
    engine.release_memory_occupation()
    with monkeypatch.context() as patch:
        leave_free(patch, engine, 0)
        with pytest.raises(OutOfMemoryError, match="weights"):
            WeightSync(B, engine).push()
    with engine.awake():
        assert_serves(engine, A)


def test_weights_that_cannot_be_parked_stay_in_service(make_engine, monkeypatch):
    engine, copy_out = make_engine(A, device="cpu"), HostRegion._copy_out

    def fill_the_disk(region, data):
        if "head" in region.name:  # by now the rest is parked
            raise OSError("No space left on device")
        return copy_out(region, data)

    monkeypatch.setattr(HostRegion, "_copy_out", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        engine.release_memory_occupation()
    assert_serves(engine, A)
