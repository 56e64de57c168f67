"""Whatever a trainer wrapped its model in, the engine computes what that model's own forward does."""

import copy

import peft
import pytest
import torch
from harness import A, assert_serves
from support import tiny_model
from torch import nn

from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@torch.no_grad()
def train(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return model.eval()


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"], **options})


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, nn.Linear(64, 1)

    def forward(self, ids):
        return self.pretrained_model(ids)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_peft(make_engine, options, tied):
    model = tiny_model(tie_word_embeddings=tied)
    engine = make_engine(model)
    model = train(peft.get_peft_model(model, lora(**options)))
    sync = WeightSync(model, engine)
    sync.push()
    assert_serves(engine, model)
    with model.disable_adapter():
        sync.push()
        assert_serves(engine, model)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, torch.compile, WithValueHead])
def test_wrappers_at_the_start_and_in_a_push(make_engine, wrap, adapted):
    model = train(peft.get_peft_model(tiny_model(), lora())) if adapted else tiny_model()
    wrapped = wrap(model)
    engine = make_engine(wrapped)
    assert_serves(engine, model)
    WeightSync(train(wrapped, seed=1), engine).push()
    assert_serves(engine, model)


def test_switching_adapters_leaves_no_stale_prefix(make_engine):
    model = train(peft.get_peft_model(tiny_model(), lora()))
    engine = make_engine(model)
    for _ in range(2):
        assert_serves(engine, model)
    model.add_adapter("other", lora(target_modules=["k_proj"]))
    model.set_adapter("other")
    WeightSync(train(model), engine).push()
    assert_serves(engine, model)
    assert engine.stats()["cached_tokens"] == 32


def test_a_lora_push_also_brings_the_base_when_the_engine_lacks_it(make_engine):
    model, engine = train(peft.get_peft_model(tiny_model(seed=1), lora())), make_engine(A)
    sync = WeightSync(model, engine)
    sync.push()
    assert_serves(engine, model)
    engine.release_memory_occupation(keep_weights=False)
    train(model, seed=1)
    sync.push()
    with engine.awake():
        assert_serves(engine, model)


def test_1000_pushes_of_a_bf16_lora_model_erode_nothing(make_engine):
    base = tiny_model().bfloat16()
    engine = make_engine(base)
    plain = engine.weights_checksum()
    model = train(peft.get_peft_model(base, lora(target_modules=["q_proj"])))
    before, sync = copy.deepcopy(model.state_dict()), WeightSync(model, engine)
    sync.push()
    first = engine.weights_checksum()
    for _ in range(999):
        sync.push()
    assert engine.weight_version == 1000
    assert engine.weights_checksum() == first != plain
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
