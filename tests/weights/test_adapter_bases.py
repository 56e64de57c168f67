"""A resident adapter is the one that PEFT would compute, on the base that it was made for."""

import copy
import shutil

import peft
import pytest
import torch
from core.harness import A, B
from saving import HubCache, adapted, edit_json, gap, save
from support import tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

load = AutoModelForCausalLM.from_pretrained


def as_tensors(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False), model.peft_config["default"].to_dict()


@pytest.fixture
def base(tmp_path):
    return save(tmp_path / "base", A)


@pytest.fixture
def model(base):
    return adapted(load(base))


@pytest.fixture
def folder(tmp_path, model):
    return save(tmp_path / "adapter", model)


def nudged(model):
    """As after fine-tuning."""
    model = copy.deepcopy(model)
    model.model.layers[1].mlp.up_proj.weight.data *= 1.05
    return model


OTHERS = {
    "unrelated": (lambda: B, "embed_tokens"),
    "fine-tuned": (lambda: nudged(A), "layers.1.mlp.up_proj"),
    "another function of the same weights": (lambda: tiny_model(rms_norm_eps=0.1), "norm_eps"),
}


@pytest.mark.parametrize(("make_other", "evidence"), OTHERS.values(), ids=OTHERS)
def test_another_base_is_refused_by_every_way_in(make_engine, tmp_path, model, folder, make_other, evidence):
    other = make_other()
    for source in other, save(tmp_path / "other", other):
        engine = make_engine(source)
        with pytest.raises(ValueError, match=f"another base.*{evidence}"):
            make_engine(source, lora_paths={"x": folder})
        with pytest.raises(ValueError, match=f"another base.*{evidence}"):
            engine.load_lora_adapter("x", folder)
        with pytest.raises(ValueError, match=f"another base.*{evidence}"):
            engine.load_lora_adapter_from_tensors("x", *as_tensors(model))
        with pytest.raises(ValueError, match=evidence if evidence == "norm_eps" else "other weights"):
            engine.load_lora_adapter("x", model)
        assert engine.stats()["adapters"] == []

    edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    engine.load_lora_adapter("x", folder)
    assert gap(engine, adapted(other), "x") < 1e-4


def test_a_server_compares_the_base_too(server, saved, tmp_path):
    own, other = (adapted(load(each.folder)) for each in saved)
    with pytest.raises(ValueError, match="another base"):
        server.load_lora_adapter("x", str(save(tmp_path, other)))
    with pytest.raises(ValueError, match="another base"):
        server.load_lora_adapter_from_tensors("x", *as_tensors(other))
    server.load_lora_adapter_from_tensors("x", *as_tensors(own))
    assert gap(server, own, "x") < 1e-4
    server.unload_lora_adapter("x")


def test_a_quantised_model_is_compared_by_its_embedding(make_engine, tmp_path, folder):
    quantized = save(tmp_path / "quantized", nudged(A))  # whose matrices are only near the base's
    edit_json(quantized / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert make_engine(quantized, lora_paths={"x": folder}).stats()["adapters"] == ["x"]
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(quantized))
    assert make_engine(A, lora_paths={"x": folder}).stats()["adapters"] == ["x"]
    with pytest.raises(ValueError, match="another base"):
        make_engine(B, lora_paths={"x": folder})


def test_a_base_in_the_hubs_cache_is_compared(make_engine, tmp_path, monkeypatch):
    hub = HubCache(tmp_path, monkeypatch)
    hub.add("org/base", A)
    hub.add("org/base", nudged(A), revision="v2")
    model = adapted(load("org/base"))
    settings = hub.add("org/adapter", model) / "adapter_config.json"
    assert gap(make_engine(A, lora_paths={"x": "org/adapter"}), model, "x") < 1e-4
    with pytest.raises(ValueError, match="another base"):
        make_engine(B).load_lora_adapter("x", "org/adapter")

    engine = make_engine("org/base", revision="v2")
    engine.load_lora_adapter("x", "org/adapter")  # PEFT notes a revision only when it is told to
    edit_json(settings, revision="main")
    with pytest.raises(ValueError, match="another base"):
        engine.load_lora_adapter("x", "org/adapter")


def test_the_same_base_in_another_place_or_form_is_taken(make_engine, tmp_path, base, model, folder, caplog):
    resized = load(base)
    resized.resize_token_embeddings(336, mean_resizing=False)
    longer = {"json_model_override_args": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}}
    for source, options in [
        (shutil.copytree(base, tmp_path / "copy"), longer),
        (save(tmp_path / "rounded", load(base, dtype=torch.bfloat16)), {"dtype": "float16"}),
        (base, {"dtype": "bfloat16"}),
        (base, {"tp_size": 2}),
        (base, {"model_impl": "transformers"}),
        (base, {"load_format": "dummy"}),
        (load(base, rms_norm_eps=0.1), {}),
        (resized, {}),
        (AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0), {}),
        (peft.get_peft_model(load(base), peft.LoraConfig(target_modules=["q_proj"])), {}),  # which adds nothing yet
    ]:
        engine = make_engine(source, lora_paths={"x": folder}, **options)
        engine.load_lora_adapter_from_tensors("y", *as_tensors(model))
        assert engine.stats()["adapters"] == ["x", "y"]
    assert "adapter was made for" not in caplog.text


def test_where_only_the_names_differ_there_is_a_warning(make_engine, tmp_path, base, model, folder, caplog):
    engine = make_engine(base)
    moved = base.rename(tmp_path / "moved")
    engine.load_lora_adapter("x", folder)
    assert not caplog.text

    engine = make_engine(moved, lora_paths={"x": folder})
    engine.load_lora_adapter("x", folder)
    assert gap(engine, model, "x") < 1e-4
    [warning] = caplog.messages
    assert str(base) in warning
    assert str(moved) in warning


def test_weights_that_were_pushed_since_are_no_reason_to_refuse(make_engine, tmp_path, base, folder, caplog):
    trained = nudged(load(base))
    for source, options in (base, {}), (base, {"load_format": "dummy"}), (save(tmp_path / "other", B), {}):
        caplog.clear()
        engine = make_engine(source, **options)
        WeightSync(trained, engine).push()
        engine.load_lora_adapter("x", folder)
        assert gap(engine, adapted(trained), "x") < 1e-4
        assert "updated since" in caplog.text

    engine = make_engine(base)
    engine.release_memory_occupation(keep_weights=False)
    engine.load_lora_adapter("x", folder)


def test_an_update_from_disk_makes_that_folder_the_base(make_engine, tmp_path, base, model, folder, caplog):
    engine = make_engine(base, lora_paths={"x": folder})
    engine.update_weights_from_disk(save(tmp_path / "other", B))
    assert "resident adapters (x) now go on" in caplog.text
    with pytest.raises(ValueError, match="another base"):
        engine.load_lora_adapter("x", folder)
    engine.update_weights_from_disk(base)
    engine.load_lora_adapter("x", folder)
    assert gap(engine, model, "x") < 1e-4


def test_a_saved_adapter_does_not_go_on_top_of_itself(make_engine, tmp_path):
    model = adapted(A)  # it names no base
    folder, both = save(tmp_path / "adapter", model), save(tmp_path / "both", A, model)
    pushed = make_engine(A)
    WeightSync(model, pushed).push()
    for engine in make_engine(model), make_engine(both), pushed:
        with pytest.raises(ValueError, match="merged"):
            engine.load_lora_adapter("x", folder)
        WeightSync(A, engine).push()
        engine.load_lora_adapter("x", folder)
        assert gap(engine, model, "x") < 1e-4

    second = adapted(load(save(tmp_path / "merged", copy.deepcopy(model).merge_and_unload())), 2)
    assert gap(make_engine(model, lora_paths={"x": save(tmp_path / "second", second)}), second, "x") < 1e-4


def test_a_sharded_model_is_compared_too(make_engine, process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(adapted(A), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(ValueError, match="other weights"):
        make_engine(B).load_lora_adapter("x", model)


# Settings


def test_settings_that_leave_the_arithmetic_alone(make_engine, base, folder):
    engine = make_engine(base)
    for changes in [
        {"unsloth_training_method": "lora", "unsloth_fixed": True},
        {"lorap_lr_ratio": 16.0, "trained_on": ["maths"], "notes": {"seed": 1}},
        {"corda_config": {"corda_method": "ipm"}, "loftq_config": {"loftq_bits": 4}},
        {"alpha_pattern": {"q_proj": 0}},
        {"peft_version": "9.0.0", "trainer": "ours", "future_config": None},
    ]:
        original = (folder / "adapter_config.json").read_text()
        edit_json(folder / "adapter_config.json", **changes)
        engine.load_lora_adapter("x", folder)
        assert gap(engine, peft.PeftModel.from_pretrained(load(base), folder), "x") < 1e-4
        (folder / "adapter_config.json").write_text(original)


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_starts_that_leave_the_base_alone(make_engine, tmp_path, start):
    if start not in str(peft.LoraConfig.__annotations__["init_lora_weights"]):
        pytest.skip("the installed PEFT is older")
    model = adapted(A, init_lora_weights=start)
    assert gap(make_engine(A, lora_paths={"x": save(tmp_path, model)}), model, "x") < 1e-4


def test_settings_under_which_peft_computes_something_else(make_engine):
    engine, (tensors, settings) = make_engine(A), as_tensors(adapted(A))
    for changes, reason in [
        ({"lora_alpha": 0}, "lora_alpha=0"),
        ({"alpha_pattern": {".*": 0}}, "change nothing"),
        ({"target_modules": ["q_proj"]}, "tensors for .*down_proj"),
        ({"target_modules": r".*\.0\..*(q|down)_proj"}, "tensors for .*layers.1"),
        ({"exclude_modules": ["q_proj"]}, "tensors for .*q_proj"),
        ({"layers_to_transform": [1]}, "tensors for .*layers.0"),
        ({"target_modules": "all-linear"}, "lacks .*k_proj"),
        ({"target_modules": ".*(q|k|down)_proj"}, "lacks .*k_proj"),
        ({"target_modules": "("}, "cannot be matched"),
        ({"target_modules": "((a{1000}){1000}){1000}"}, "too complex"),
        ({"rank_pattern": dict.fromkeys(map(str, range(5000)), 8)}, "may have 4096"),
        ({"target_modules": 3}, "target_modules"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"future_config": {"size": 2}}, "future_config"),
        ({"peft_version": "9.0.0", "future_tokens": [3]}, "future_tokens"),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "corda", "loftq", "lora_ga", "astra")),
    ]:
        with pytest.raises(ValueError, match=reason):
            engine.load_lora_adapter_from_tensors("x", tensors, settings | changes)


def test_adapters_that_are_nothing(make_engine, tmp_path, caplog):
    engine, (tensors, settings) = make_engine(A), as_tensors(adapted(A))
    with pytest.raises(ValueError, match="tensors are zero"):
        engine.load_lora_adapter_from_tensors("x", {name: 0 * each for name, each in tensors.items()}, settings)
    with pytest.raises(ValueError, match="scale of 0"):
        engine.load_lora_adapter("x", adapted(A, alpha_pattern={".*": 0}))
    new = peft.get_peft_model(copy.deepcopy(A), peft.LoraConfig(target_modules=["q_proj"]))
    engine.load_lora_adapter("x", save(tmp_path, new))
    assert "changes nothing" in caplog.text


def test_a_live_adapter_with_an_alpha_of_zero(make_engine):
    model, engine = adapted(A, lora_alpha=0), make_engine(A)
    for way_in in make_engine, lambda given: engine.load_lora_adapter("x", given), lambda m: WeightSync(m, engine):
        with pytest.raises(ValueError, match="lora_alpha=0"):
            way_in(model)
