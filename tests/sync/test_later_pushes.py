"""With LoRA, a later push sends only what can have changed, and misses nothing that has."""

import copy

import pytest
import serving
import torch
from recording import Watched
from support import SMOLLM, assert_matches, random_prompts, tiny_model
from torch_sender import own_port
from trainers import WithValueHead, adapted, tied
from transformers import AutoModelForCausalLM
from zoo import build

from rollout import RolloutClient
from rollout.models.families import FAMILIES
from weight_sync import WeightSync
from weight_sync.sources import survey

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def names(*kinds):
    return {f"model.layers.{index}.{kind}.weight" for index in (0, 1) for kind in kinds}


ADAPTED = names("self_attn.q_proj", "mlp.down_proj")
EVERYTHING = set(dict(tied().named_parameters()))
UP = "model.layers.1.mlp.up_proj.weight"


def assert_serves(engine, model):
    assert_matches(model, engine.rollout(random_prompts(20), max_new_tokens=4, seed=0))


class Pair:
    def __init__(self, model, engine):
        self.model, self.engine = model, Watched(engine)
        self.sync = WeightSync(model, self.engine)
        assert self.push() >= EVERYTHING

    def push(self):
        self.sync.push()
        assert_serves(self.engine, self.model)
        return self.engine.sent


@pytest.fixture
def pair(make_engine):
    return Pair(adapted(tied()), make_engine(tiny_model()))


def test_only_adapted_and_trained_tensors_are_sent_again(pair, make_engine):
    assert pair.push() == ADAPTED
    assert Pair(adapted(tied(), modules_to_save=["lm_head"]), pair.engine.engine).push() == {*ADAPTED, "lm_head.weight"}
    assert Pair(tied().requires_grad_(False), make_engine(tied())).push() == EVERYTHING


def test_a_write_through_data_is_noticed(pair):
    pair.model.get_base_model().get_parameter(UP).data[:, 1] *= -1
    assert pair.push() == {*ADAPTED, UP}
    assert pair.push() == ADAPTED


def test_a_parameter_that_was_trained_and_then_frozen_is_sent(pair):
    parameter = pair.model.get_base_model().get_parameter(UP).requires_grad_()
    assert pair.push() == {*ADAPTED, UP}
    ids = torch.tensor(random_prompts(8))
    pair.model(ids, labels=ids).loss.backward()
    torch.optim.SGD([parameter], lr=0.1).step()
    parameter.requires_grad_(False)
    assert pair.push() == {*ADAPTED, UP}
    assert pair.push() == ADAPTED


def test_adapters_disabled_merged_switched_and_unloaded(pair):
    model = pair.model
    with model.disable_adapter():
        assert pair.push() == ADAPTED
        assert pair.push() == set()
    assert pair.push() == ADAPTED
    model.merge_adapter()
    assert pair.push() == ADAPTED
    assert pair.push() == set()
    model.unmerge_adapter()
    assert pair.push() == ADAPTED
    model.add_adapter("other", adapted(tied(), target_modules=["v_proj"]).peft_config["default"])
    model.eval().set_adapter("other")
    assert pair.push() == ADAPTED | names("self_attn.v_proj")
    assert pair.push() == names("self_attn.v_proj")
    model.unload()
    assert pair.push() == EVERYTHING


def someone_else_pushes(engine):
    WeightSync(tiny_model(), engine).push()


def someone_else_sends_a_tensor(engine):
    engine.update_weights_from_tensor({UP: torch.ones(96, 64)}, weight_version=engine.weight_version)


def weights_are_discarded(engine):
    engine.release_memory_occupation(["weights"], keep_weights=False)


@pytest.mark.parametrize("disturb", [someone_else_pushes, someone_else_sends_a_tensor, weights_are_discarded])
def test_an_engine_or_a_server_without_the_base_gets_everything(pair, server, disturb):
    disturb(pair.engine.engine)
    assert pair.push() == EVERYTHING
    assert pair.push() == ADAPTED

    beside = Watched(pair.engine.engine)  # it is sent what the server is
    with WeightSync(pair.model, [server, beside]) as sync:
        sync.push()
        sync.push()
        assert beside.sent == ADAPTED
        disturb(server)
        sync.push()
    assert beside.sent == EVERYTHING
    assert_serves(server, pair.model)


def test_a_server_that_was_restarted_on_its_port_gets_everything(saved, monkeypatch):
    model = adapted(tied())
    with own_port() as port:
        with serving.launch(saved[0].folder, monkeypatch, device="cpu", port=port) as first:
            client = RolloutClient(first.url)
            sync = WeightSync(model, client)
            sync.push()
        with serving.launch(saved[0].folder, monkeypatch, device="cpu", port=port), client, sync:
            assert sync.push() == 1
            assert_serves(client, model)


def swap(tensor, first, second):
    tensor[[first, second]] = tensor[[second, first]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 16), (64, 512), (32, 4084)])
@pytest.mark.parametrize("offset", [0, 1])
def test_fingerprints_notice_changes_that_keep_sums(dtype, shape, offset):
    values = torch.randn(shape[0] * shape[1] + offset, generator=torch.Generator().manual_seed(0))
    tensor = values.to(dtype)[offset:].view(shape)
    seen = [survey.fingerprints({"": tensor})[""]]
    for change in (
        lambda: swap(tensor, 0, 2),
        lambda: swap(tensor.t(), 0, 4),
        *(tensor[:, column].neg_ for column in range(4)),
        tensor[3].neg_,
        tensor[0, 0].neg_,
        tensor[-1, -1].neg_,
        tensor.neg_,
    ):
        change()
        seen.append(survey.fingerprints({"": tensor})[""])
    assert len(set(seen)) == len(seen)
    assert survey.fingerprints({"": tensor})[""] == seen[-1]


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0} | parameters}


YARN = rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)


@pytest.mark.parametrize("other", [rope(rope_theta=500.0), YARN])
def test_other_rope_settings_are_refused(make_engine, server, other):
    for engine in (make_engine(tiny_model()), server):
        model = WithValueHead(tiny_model())
        with WeightSync(model, engine) as sync:
            sync.push()
            model.pretrained_model = tiny_model(**other)
            with pytest.raises(ValueError, match="differ in rope"):
                sync.push()
        assert engine.weight_version == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        *(
            (family, YARN | {"sliding_window": 8, "use_sliding_window": True})
            for family in ("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text")
        ),
    ],
)
def test_an_unchanged_configuration_is_accepted(make_engine, tmp_path, family, settings):
    build(family, **copy.deepcopy(settings)).save_pretrained(tmp_path)
    engine = make_engine(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    for model in (build(family, 1, **copy.deepcopy(settings)), adapted(loaded)):
        WeightSync(model, engine).push()
        assert_serves(engine, model)


def test_a_vocabulary_that_was_resized_after_the_sync_was_made_is_accepted(make_engine):
    model, engine = tiny_model(), make_engine(tiny_model(vocab_size=336))
    sync = WeightSync(model, engine)
    model.resize_token_embeddings(336, mean_resizing=False)
    sync.push()
    assert_serves(engine, model)


@pytest.mark.hub
def test_a_published_configuration_is_accepted(make_engine):
    engine = make_engine(SMOLLM, dtype="float32")
    assert WeightSync(AutoModelForCausalLM.from_pretrained(SMOLLM), engine).push() == 1
