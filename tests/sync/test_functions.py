"""A function that yields named tensors, in place of a model."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_matches, random_prompts, tiny_model
from zoo import build

from rollout import StateError
from weight_sync import WeightSync

A, B = tiny_model(), tiny_model(seed=1)
DOWN = "model.layers.1.mlp.down_proj.weight"


def drawn(engine):
    return engine.rollout(random_prompts(9), max_new_tokens=4)


def through_one_buffer(model):
    buffer = torch.empty(1 << 16)
    for name, tensor in model.state_dict().items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize("transport", ["direct", "ipc", "nccl"])
@pytest.mark.parametrize("bucket_bytes", [1 << 15, 1 << 28])
def test_by_every_transport_from_a_buffer_that_is_reused(request, make_engine, saved, transport, bucket_bytes):
    engine = make_engine(saved[0].model) if transport == "direct" else request.getfixturevalue("server")
    with WeightSync(lambda: through_one_buffer(saved[1].model), engine, transport) as sync:
        sync._source._bucket_bytes = bucket_bytes
        assert sync.push(7) == 7
    assert_matches(saved[1].model, drawn(engine))


def test_experts_may_come_one_by_one_as_on_disk(make_engine, tmp_path):
    model = build("qwen3_moe", seed=1)
    model.save_pretrained(tmp_path)
    tensors, engine = load_file(tmp_path / "model.safetensors"), make_engine(build("qwen3_moe"))
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in tensors
    WeightSync(tensors.items, engine).push()
    assert_matches(model, drawn(engine))


def test_the_head_is_tied_if_it_equals_the_embedding(make_engine):
    first, second = (tiny_model(seed=seed, tie_word_embeddings=True) for seed in (2, 3))
    engine = make_engine(first)
    for model, function in (second, second.named_parameters), (A, A.state_dict), (first, first.state_dict):
        WeightSync(function, engine).push()
        assert engine.stats()["tied"] == (model is not A)
        assert_matches(model, drawn(engine))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pairs: [*pairs[:-2], pairs[-1]], "model.norm.weight"),
        (lambda pairs: [*pairs, pairs[3]], "twice"),
        (lambda pairs: [*pairs, ("decoder.layers.0.mlp.linear_fc2.weight", pairs[3][1])], "linear_fc2"),
        (lambda pairs: [(name, each[:, :48] if name == DOWN else each) for name, each in pairs], DOWN),
        (lambda pairs: [(name, each / 0 if name == DOWN else each) for name, each in pairs], f"{DOWN} holds NaN"),
        (lambda pairs: [(name, each.numpy()) for name, each in pairs], "not this ndarray"),
        (lambda pairs: [each for _, each in pairs], r"\(name, tensor\) pairs"),
        (lambda pairs: [], "yields no tensor"),
    ],
)
def test_what_is_wrong_changes_nothing_and_the_function_runs_to_its_end(make_engine, change, cause):
    engine, ended = make_engine(A), []

    def function():
        yield from change([*B.state_dict().items()])
        ended.append(True)

    with pytest.raises(ValueError, match=cause):
        WeightSync(function, engine).push()
    assert ended == [True]
    assert_matches(A, drawn(engine))


def test_a_function_that_fails_while_it_sends_leaves_no_mixture_in_use(make_engine):
    engine, calls = make_engine(A), []

    def function():
        calls.append(0)
        for name, tensor in B.state_dict().items():
            if len(calls) == 2 and name == DOWN:
                raise ConnectionError("a gather has failed")
            yield name, tensor

    sync = WeightSync(function, engine)
    sync._source._bucket_bytes = 1
    with pytest.raises(ConnectionError):
        sync.push()
    with pytest.raises(StateError, match="half written"):
        drawn(engine)
    sync.push()
    assert_matches(B, drawn(engine))


def test_an_iterator_that_is_not_made_afresh_changes_nothing(make_engine):
    engine, pairs = make_engine(A), B.named_parameters()
    with pytest.raises(ValueError, match="function that"):
        WeightSync(pairs, engine)
    with pytest.raises(ValueError, match="afresh"):
        WeightSync(lambda: pairs, engine).push()
    assert_matches(A, drawn(engine))


def test_what_needs_a_model_is_refused(make_engine):
    with pytest.raises(ValueError, match="adapter needs"):
        WeightSync(B.state_dict, make_engine(A), adapter="tuned")
    model = tiny_model()
    with pytest.raises(ValueError, match="share"):
        WeightSync(B.state_dict, make_engine(model, share_weights=True)).push()
    torch.testing.assert_close(model.state_dict(), A.state_dict())
