"""A folder or a hub name gives what transformers loads from it, at the start and in an update, or an error."""

import shutil
import sys

import pytest
import torch
from core.harness import A, B
from safetensors.torch import load_file, save_file
from saving import PROMPT, HubCache, adapted, edit_json, gap, save
from support import tiny_model
from tiny_tokenizers import EOS, TURN, byte_level, saying
from transformers import AutoModel, AutoModelForCausalLM

from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

load = AutoModelForCausalLM.from_pretrained


@pytest.fixture
def assert_as_transformers(make_engine):
    def check(name, unlike=None, before=B):
        expected, started, updated = load(name), make_engine(name), make_engine(before)
        updated.update_weights_from_disk(name)
        assert max(gap(started, expected), gap(updated, expected)) < 1e-4
        assert unlike is None or gap(started, unlike) > 0.01
        return started

    return check


@pytest.fixture
def assert_refused(make_engine):
    def check(name, reason):
        with pytest.raises(ValueError, match=reason):
            make_engine(name)
        engine = make_engine(B)
        with pytest.raises(ValueError, match=reason):
            engine.update_weights_from_disk(name)
        assert gap(engine, B) < 1e-4

    return check


# Adapters that are part of the model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids="+".join,
)
def test_weights_beside_an_adapter(assert_as_transformers, tmp_path, options):
    assert_as_transformers(save(tmp_path, A, adapted(A, **options)), unlike=A)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids="+".join)
def test_an_adapter_is_never_served_without_some_tensors(assert_as_transformers, assert_refused, tmp_path, options):
    model = adapted(A, **options)
    _, report = load(save(tmp_path, A, model), output_loading_info=True)
    if report["missing_keys"]:  # some releases look for them under another name, and go on without them
        assert_refused(tmp_path, "finds no .*load it with PEFT")
    else:
        assert gap(assert_as_transformers(tmp_path), model) < 1e-4


@pytest.mark.parametrize(("family", "target"), [("qwen2", "embed_tokens"), ("gpt2", "c_attn")])
def test_an_adapter_beside_tied_weights(assert_as_transformers, tmp_path, family, target):
    base, other = (tiny_model(family, seed, tie_word_embeddings=True) for seed in range(2))
    folder = save(tmp_path / "both", base, adapted(base, target_modules=[target]))
    engine = assert_as_transformers(folder, unlike=base, before=other)
    engine.update_weights_from_disk(save(tmp_path / "other", other))
    assert gap(engine, other) < 1e-4


def test_later_updates_leave_nothing_of_the_folders_adapter(make_engine, tmp_path):
    folder, other = save(tmp_path / "both", A, adapted(A)), adapted(A, 2)
    for update, expected in [
        (lambda engine: WeightSync(B, engine).push(), B),
        (lambda engine: WeightSync(other, engine).push(), other),
        (lambda engine: WeightSync(other, engine, adapter="x").push(), A),
        (lambda engine: engine.update_weights_from_tensor(A.state_dict()), A),
        (lambda engine: engine.update_weights_from_disk(save(tmp_path / "plain", A)), A),
        (lambda engine: engine.update_weights_from_disk(folder), load(folder)),
    ]:
        engine = make_engine(folder)
        update(engine)
        assert gap(engine, expected) < 1e-4


def test_an_adapter_alone_brings_the_base_that_it_names(assert_as_transformers, assert_refused, tmp_path):
    base = save(tmp_path / "base", A, byte_level())
    folder = save(tmp_path / "adapter", adapted(load(base)))
    assert assert_as_transformers(folder, unlike=A).tokenizer.eos_token_id == EOS

    tokenizer = byte_level()
    tokenizer.eos_token = "<|turn|>"
    assert assert_as_transformers(save(folder, tokenizer)).tokenizer.eos_token_id == TURN

    save(base, adapted(A, 2))
    assert_refused(folder, "has an adapter too")
    shutil.rmtree(base)
    assert_refused(folder, "whose base cannot be found")


def test_on_the_hub_an_adapter_goes_on_the_base_that_it_names(assert_as_transformers, tmp_path, monkeypatch):
    hub = HubCache(tmp_path, monkeypatch)
    hub.add("org/base", A)
    model = adapted(load("org/base"))
    hub.add("org/both", B, model)
    assert gap(assert_as_transformers("org/both", unlike=A), model) < 1e-4


@torch.no_grad()
def test_an_adapter_counts_in_embeddings_too(make_engine, tmp_path):
    model = adapted(A)
    [vector] = make_engine(save(tmp_path, A, model), is_embedding=True).encode([PROMPT])
    hidden = model.get_base_model().model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert vector == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


def test_a_faulty_adapter_beside_weights(assert_refused, tmp_path, monkeypatch):
    model = adapted(A)
    for changes, reason in [
        ({"lora_alpha": 0}, "lora_alpha=0"),
        ({"target_modules": ["q_proj"]}, "no place for .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "finds no .*k_proj"),
        ({"use_future_variant": True}, "use_future_variant"),
        ({"peft_type": "FUTURE"}, "FUTURE"),
        ({"r": "8"}, "r cannot be '8'"),
        ({"r": 4}, "cannot load"),
    ]:
        edit_json(save(tmp_path, A, model) / "adapter_config.json", **changes)
        assert_refused(tmp_path, reason)
    (save(tmp_path, model) / "adapter_model.safetensors").unlink()
    assert_refused(tmp_path, "adapter_model.safetensors is missing")
    monkeypatch.setitem(sys.modules, "weight_sync.sources.peft", None)
    assert_refused(tmp_path, "pip install peft")


# Which files


def test_a_single_file_wins_over_shards_and_pickles(assert_as_transformers, tmp_path, caplog):
    folder = save(tmp_path / "single", A)
    B.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    shutil.copytree(tmp_path / "shards", folder, dirs_exist_ok=True)
    torch.save(B.state_dict(), folder / "pytorch_model.bin")
    assert_as_transformers(folder, unlike=B)
    assert "holds weights twice" in caplog.text

    caplog.clear()
    save(folder, A)  # which removes the shards, and may leave their index
    assert_as_transformers(folder, unlike=B)
    assert "twice" not in caplog.text


def test_the_configuration_may_name_the_weights(assert_as_transformers, assert_refused, tmp_path):
    save_file(load_file(save(tmp_path, A) / "model.safetensors"), tmp_path / "best.safetensors")
    edit_json(save(tmp_path, B) / "config.json", transformers_weights="best.safetensors")
    assert_as_transformers(tmp_path, unlike=B)
    for name, reason in [("gone.safetensors", "is missing"), ("../x.safetensors", "must name"), ("x.bin", "must name")]:
        edit_json(tmp_path / "config.json", transformers_weights=name)
        assert_refused(tmp_path, reason)


def test_weights_of_unusual_names_are_fetched_from_the_hub(make_engine, tmp_path, monkeypatch):
    remote, local = save(tmp_path / "remote", A), tmp_path / "local"
    (remote / "model.safetensors").rename(remote / "best.safetensors")
    edit_json(save(remote, B) / "config.json", transformers_weights="best.safetensors")
    local.mkdir()

    def download(_, allow_patterns, **options):
        for path in {path for pattern in allow_patterns for path in remote.glob(pattern)}:
            shutil.copy(path, local)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert gap(make_engine("org/model"), A) < 1e-4


def test_the_shards_of_several_ranks_are_not_passed_over(assert_refused, tmp_path):
    save_file(B.state_dict(), save(tmp_path, A) / "shard-00001-model-00001-of-00001.safetensors")
    assert_refused(tmp_path, "several ranks")


# Configurations


def test_a_configuration_for_this_version_of_transformers(assert_as_transformers, tmp_path):
    shutil.copy(save(tmp_path, A) / "config.json", tmp_path / "config.4.0.0.json")
    edit_json(tmp_path / "config.json", configuration_files=["config.4.0.0.json", "config.99.0.0.json"])
    edit_json(tmp_path / "config.4.0.0.json", rms_norm_eps=0.1)
    assert_as_transformers(tmp_path, unlike=A, before=tiny_model(rms_norm_eps=0.1))


def test_mistral_with_layer_types(assert_as_transformers, make_engine, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    uniform = tiny_model("mistral", sliding_window=8)
    edit_json(save(tmp_path, uniform) / "config.json", layer_types=kinds)
    before = tiny_model("ministral", 1, sliding_window=8, layer_types=kinds)
    engine = assert_as_transformers(tmp_path, unlike=uniform, before=before)
    assert engine.stats()["model_impl"] == "rollout"
    WeightSync(before, engine).push()
    assert gap(engine, before) < 1e-4

    live = tiny_model("mistral", sliding_window=8, layer_types=kinds)  # this class takes no notice of them
    assert gap(make_engine(live), live) < 1e-4
    with pytest.raises(ValueError, match="another model"):
        WeightSync(live, engine).push()

    edit_json(save(tmp_path / "body", uniform.model) / "config.json", layer_types=kinds)
    [vector] = make_engine(tmp_path / "body").encode([PROMPT])
    hidden = AutoModel.from_pretrained(tmp_path / "body")(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert vector == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


def test_a_live_model_whose_rope_settings_were_changed_too_late(make_engine):
    model = tiny_model()
    make_engine(model.half())
    model.config.rope_parameters["rope_theta"] = 500.0
    with pytest.raises(ValueError, match="RoPE settings"):
        make_engine(model)


def test_an_update_does_not_pass_over_code_or_pooling(make_engine, tmp_path):
    (save(tmp_path, A) / "modules.json").write_text('[{"type": "sentence_transformers.models.Transformer"}]')
    with pytest.raises(ValueError, match="normalises"):
        make_engine(B, is_embedding=True).update_weights_from_disk(tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(ValueError, match="own model code"):
        make_engine(B, trust_remote_code=True).update_weights_from_disk(tmp_path)


def test_an_update_brings_no_eos_at_which_the_engine_would_go_on(make_engine, tmp_path):
    engine = make_engine(save(tmp_path / "first", A))
    folder = save(tmp_path / "second", B)
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    with pytest.raises(ValueError, match="ends its samples with id 7"):
        engine.update_weights_from_disk(folder)
    engine = make_engine(folder)
    engine.update_weights_from_disk(folder)
    assert engine.rollout([PROMPT], **saying([5, 9, 5])).completion_ids == [[5, 9]]
