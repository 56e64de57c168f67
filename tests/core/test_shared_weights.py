"""An engine on the trainer's own parameters."""

import copy
import time

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from core.harness import PROMPT, B, assert_serves
from support import assert_matches, random_prompts, tiny_model
from transformers import AutoModelForCausalLM

from rollout import StateError
from rollout.scheduler.rows import Rows
from weight_sync import WeightSync

NAME = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("--device")


@pytest.fixture
def model(device):
    return tiny_model().to(device)


def step(model, optimizer):
    ids = torch.tensor(random_prompts(12, 12), device=model.device)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def cached_tokens(engine):
    return engine.generate(None, {"max_new_tokens": 1}, PROMPT)["meta_info"]["cached_tokens"]


def assert_equal(model, state):
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "tied"), [("qwen3", False), ("qwen2", True)])
def test_training_goes_as_it_would_alone_and_the_engine_follows_without_a_push(make_engine, device, family, tied):
    model, twin = (tiny_model(family, tie_word_embeddings=tied).to(device) for _ in range(2))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (model, twin)]
    engine = None
    for _ in range(3):  # the first step comes before the engine, so that the optimizer has state
        step(model, optimizers[0])
        step(twin, optimizers[1])
        engine = engine or make_engine(model, share_weights=True)
        assert_serves(engine, model)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)
    assert engine.stats()["bytes"]["weights"] == 0


def test_a_push_only_moves_the_version(make_engine, model, monkeypatch):
    engine = make_engine(model, share_weights=True)
    checksum = make_engine(model).weights_checksum()
    monkeypatch.delattr(torch, "_foreach_copy_")
    assert WeightSync(model, engine).push() == 1
    assert engine.weights_checksum() == checksum
    assert_serves(engine, model)


def test_no_cached_prefix_outlives_a_call_or_a_block(make_engine, model):
    engine = make_engine(model, share_weights=True)
    assert [cached_tokens(engine), cached_tokens(engine)] == [0, 0]
    model.get_parameter(NAME).data.mul_(2)  # which torch's version counter does not see
    with engine.awake():
        assert [cached_tokens(engine), cached_tokens(engine)] == [0, 32]
        assert_serves(engine, model)
    model.get_parameter(NAME).data.mul_(-1)
    with engine.awake():
        assert_serves(engine, model)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_step_inside_a_block_empties_the_cache_too(make_engine, model, options):
    engine = make_engine(model, share_weights=True)
    with engine.awake():
        assert_serves(engine, model)
        step(model, torch.optim.AdamW(model.parameters(), lr=0.01, **options))
        assert cached_tokens(engine) == 0
        assert_serves(engine, model)


def test_a_write_that_torch_does_not_see_empties_the_cache_too(make_engine, model, monkeypatch):
    """Also when it comes so soon after a call that the engine has not yet given up that call's rows."""
    vacate = Rows.vacate
    monkeypatch.setattr(Rows, "vacate", lambda *arguments: (time.sleep(0.2), vacate(*arguments))[-1])
    engine = make_engine(model, share_weights=True)
    with engine.awake():
        assert [cached_tokens(engine), cached_tokens(engine)] == [0, 32]
        model.get_parameter(NAME).data.view(-1)[-1] += 1
        assert [cached_tokens(engine), cached_tokens(engine)] == [0, 32]


def test_a_request_that_waits_through_a_pause_sees_the_step_made_in_it(make_engine, model):
    engine = make_engine(model, share_weights=True)
    with engine.awake():
        assert_serves(engine, model)
        engine.pause_generation("retract")
        groups = engine.iter_rollouts([PROMPT], max_new_tokens=4)
        step(model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True))
        engine.continue_generation()
        assert_matches(model, next(groups))


def test_nothing_that_the_engine_is_told_touches_the_model(make_engine, model, tmp_path):
    before = copy.deepcopy(model.state_dict())
    engine = make_engine(model, share_weights=True)
    B.save_pretrained(tmp_path)
    for update in (
        WeightSync(B, engine).push,
        lambda: engine.update_weights_from_disk(tmp_path),
        lambda: engine.update_weights_from_tensor({NAME: B.get_parameter(NAME)}),
    ):
        with pytest.raises(ValueError, match="would overwrite"):
            update()
    for keep in (True, False):
        engine.release_memory_occupation(keep_weights=keep)
        assert_equal(model, before)
        engine.resume_memory_occupation()
        assert_serves(engine, model)
    engine.shutdown()
    assert_equal(model, before)


def test_every_way_of_saving_keeps_every_tensor(make_engine, model, tmp_path):
    make_engine(model, share_weights=True)
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "own")
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "own"), state)
    accelerate.utils.save(model.state_dict(), tmp_path / "accelerate", safe_serialization=True)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "accelerate"), state, atol=0, rtol=0)
    torch.save(model.state_dict(), tmp_path / "torch")
    torch.testing.assert_close(torch.load(tmp_path / "torch", map_location="cpu"), state, atol=0, rtol=0)


def test_a_checkpoint_that_is_loaded_into_the_model_is_served(make_engine, device, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    engine = make_engine(torch.compile(model), share_weights=True)
    model.load_state_dict(B.state_dict())
    assert_matches(B, engine.rollout([PROMPT], max_new_tokens=4))


def flatten(model):
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    return model


def adapt(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def narrow_one(model):
    model.model.norm.half()
    return model


@pytest.mark.parametrize(
    ("prepare", "options", "reason"),
    [
        (lambda model: model, {"dtype": "bfloat16"}, "is torch.float32 on .*computes in torch.bfloat16"),
        (narrow_one, {}, "model.norm.weight is torch.float16"),
        (flatten, {}, "flat buffer"),
        (lambda model: model, {"json_model_override_args": {"num_hidden_layers": 3}}, "lack"),
        (lambda model: model, {"load_format": "dummy"}, "cannot be combined"),
    ],
)
def test_a_refusal_says_why_and_moves_nothing(make_engine, model, prepare, options, reason):
    prepared = prepare(model)
    places = [parameter.data_ptr() for parameter in prepared.parameters()]
    with pytest.raises(ValueError, match=reason):
        make_engine(prepared, share_weights=True, **options)
    assert places == [parameter.data_ptr() for parameter in prepared.parameters()]


def test_a_folder_cannot_be_shared(make_engine, tmp_path):
    with pytest.raises(ValueError, match="needs a live model"):
        make_engine(tmp_path, share_weights=True)


@pytest.mark.parametrize(
    "change", [flatten, adapt, narrow_one, lambda model: model.load_state_dict(B.state_dict(), assign=True)]
)
def test_a_model_that_has_left_the_shared_memory_is_not_answered_for(make_engine, model, change):
    engine = make_engine(model, share_weights=True)
    with engine.awake():
        change(model)
        with pytest.raises(StateError, match="create the engine after"):
            engine.rollout([PROMPT], max_new_tokens=4)
