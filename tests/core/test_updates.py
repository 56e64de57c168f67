"""The ways in for new weights, and the calls that say what is being served."""

import random

import pytest
import torch
from harness import PROMPT, A, B, assert_serves
from support import tiny_model

from weight_sync import WeightSync


def push(engine, model, folder):
    return WeightSync(model, engine).push()


def from_tensors(engine, model, folder):
    return engine.update_weights_from_tensor(model.named_parameters(), flush_cache=False)


def from_disk(engine, model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    return engine.update_weights_from_disk(folder)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("update", [push, from_tensors, from_disk])
def test_an_update_leaves_no_stale_prefix(make_engine, tmp_path, update, tied):
    old, new = (tiny_model(seed=seed, tie_word_embeddings=tied) for seed in (0, 1))
    engine = make_engine(old)
    for _ in range(2):
        assert_serves(engine, old)
    assert engine.stats()["cached_tokens"] == 32
    assert update(engine, new, tmp_path) == engine.weight_version == 1
    assert_serves(engine, new)
    assert engine.stats()["cached_tokens"] == 32
    assert_serves(engine, new)
    assert engine.stats()["cached_tokens"] == 64


@pytest.mark.parametrize("update", [push, from_disk])
def test_a_full_update_ties_and_unties_the_head(make_engine, tmp_path, update):
    engine, tied = make_engine(A), tiny_model(seed=2, tie_word_embeddings=True)
    sizes = []
    for index, model in enumerate([tied, B, tied]):
        update(engine, model, tmp_path / str(index))
        assert_serves(engine, model)
        sizes.append(engine.stats()["bytes"]["weights"])
    assert sizes[0] == sizes[2] < sizes[1]


def test_each_tensor_lands_in_its_own_slice(make_engine):
    served, target = (tiny_model(seed=seed, attention_bias=True) for seed in (0, 1))
    engine, pairs = make_engine(served), list(target.state_dict().items())
    random.Random(0).shuffle(pairs)
    for name, tensor in pairs:
        engine.update_weights_from_tensor([(name, tensor)])
        served.load_state_dict({name: tensor}, strict=False)
        assert_serves(engine, served)


def test_tensors_of_any_float_type_and_stride_are_copied_not_kept(make_engine):
    engine, model = make_engine(A), tiny_model(seed=1)
    tensors = {}
    for index, (name, parameter) in enumerate(model.named_parameters()):
        dtype = (torch.bfloat16, torch.float16, torch.float64, torch.float32)[index % 4]
        tensors[name] = torch.stack([parameter.detach().to(dtype)] * 2, dim=-1)[..., 0]
    model.load_state_dict(tensors)
    engine.update_weights_from_tensor(tensors)
    for tensor in tensors.values():
        tensor.zero_()
    assert_serves(engine, model)


def test_training_changes_nothing_until_the_push(make_engine):
    model = tiny_model()
    engine = make_engine(model)
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_serves(engine, A)
    WeightSync(model, engine).push()
    assert_serves(engine, model)


def test_versions_can_be_chosen_and_labelled(make_engine):
    engine = make_engine(A)
    sync = WeightSync(B, engine)

    def label():
        return engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 1})["meta_info"]["weight_version"]

    assert label() == "default"
    assert [(sync.push(version), label()) for version in (None, 7, "12", "warm", "warm", None, 3)] == [
        (1, "1"),
        (7, "7"),
        (12, "12"),
        (13, "warm"),
        (13, "warm"),
        (14, "14"),
        (3, "3"),
    ]
    assert_serves(engine, B)


def test_the_checksum_follows_the_weights_alone(make_engine):
    engine, other = make_engine(A), make_engine(B)
    assert engine.weights_checksum() != other.weights_checksum()
    WeightSync(B, engine).push()
    assert engine.weights_checksum() == other.weights_checksum()
    seen = {engine.weights_checksum()}
    for name, tensor in B.state_dict().items():
        nudged = tensor.clone()
        nudged.view(-1)[-1] += 1e-3
        engine.update_weights_from_tensor({name: nudged})
        seen.add(engine.weights_checksum())
    assert len(seen) == 1 + len(B.state_dict())


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_get_weights_by_name(make_engine, tied, released):
    model = tiny_model(tie_word_embeddings=tied)
    engine = make_engine(model)
    if released:
        engine.release_memory_occupation()
    for name, tensor in model.state_dict().items():
        assert engine.get_weights_by_name(name) == tensor[:100].tolist()
    assert engine.get_weights_by_name("lm_head.weight", truncate_size=2) == model.lm_head.weight[:2].tolist()
    with pytest.raises(ValueError, match=r"model\.nrom\.weight"):
        engine.get_weights_by_name("model.nrom.weight")


def test_one_push_brings_a_list_of_engines_to_one_version(make_engine):
    ready, paused, discarded = engines = [make_engine(A) for _ in range(3)]
    WeightSync(A, ready).push(5)
    paused.pause_generation()
    discarded.release_memory_occupation(keep_weights=False)
    assert WeightSync(B, engines).push() == 6
    paused.continue_generation()
    discarded.resume_memory_occupation()
    for engine in engines:
        assert engine.weight_version == 6
        assert_serves(engine, B)


def test_dummy_weights_are_replaced_by_a_push(make_engine, tmp_path):
    A.config.save_pretrained(tmp_path)
    engine = make_engine(tmp_path, load_format="dummy")
    assert engine.rollout([PROMPT], max_new_tokens=2).finish_reasons == ["length"]
    WeightSync(B, engine).push()
    assert_serves(engine, B)
