"""GPTQ checkpoints: the format against what real quantisers wrote, and what is refused.

gptq_layers.safetensors holds random layers as GPTQModel 7.7.0 and AutoGPTQ 0.7.1 stored them (CASE/stored/NAME) and as
they dequantised them, in fp16 (CASE/plain/NAME). Its metadata has each case's quantization_config. Some rows had no
negative weight, which gives an asymmetric layer zero points of 0.
"""

import json
from pathlib import Path

import pytest
import torch
from gptq_files import quantize, save_gptq
from quantized_files import read_plain
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_matches, gaps, random_prompts, tiny_model

from rollout.weights.quantized import groups, pick_reader

REAL = safe_open(Path(__file__).with_name("gptq_layers.safetensors"), framework="pt")
SETTINGS = {"quant_method": "gptq", "bits": 4, "group_size": 32}
WEIGHT = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))


def real(case, kind):
    names = REAL.keys()
    return {name.split("/")[-1]: REAL.get_tensor(name) for name in names if name.startswith(f"{case}/{kind}/")}


def layer(weight=WEIGHT, **options):
    parts, plain = quantize(weight, **options)
    return {f"x.{part}": tensor for part, tensor in parts.items()}, plain


def load(stored, **settings):
    return read_plain(stored, {**SETTINGS, **settings})


@pytest.mark.parametrize("case", sorted(REAL.metadata()))
def test_layers_read_as_their_own_quantiser_reads_them(case, caplog):
    plain = load(real(case, "stored"), **json.loads(REAL.metadata()[case]))
    halves = {name: tensor.half() for name, tensor in plain.items()}
    torch.testing.assert_close(halves, real(case, "plain"), rtol=0, atol=0)
    assert ("k_proj has zero points that overflowed" in caplog.text) == case.endswith("overflowed")


@pytest.mark.parametrize("case", ["gptqmodel_4bit_asym_act", "gptqmodel_8bit_asym_ungrouped"])
def test_zero_points_of_0_from_an_unnamed_quantiser_are_warned_of(case, caplog):
    plain = load(real(case, "stored"), **{**json.loads(REAL.metadata()[case]), "meta": None})
    assert not torch.equal(plain["k_proj.weight"].half(), real(case, "plain")["k_proj.weight"])
    assert "overflowed" in caplog.text


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(37, 102), (1, 64), (9, 4)])
def test_sizes_that_fill_no_whole_word_group_or_block(bits, shape, monkeypatch):
    monkeypatch.setattr(groups, "_BLOCK", 500)
    stored, expected = layer(torch.randn(shape), bits=bits, desc_act=True, sym=False, checkpoint_format="gptq_v2")
    weight = load(stored, bits=bits, desc_act=True, format="gptq_v2")["x.weight"]
    torch.testing.assert_close(weight, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("group_size", "desc_act"), [(32, False), (40, False), (-1, False), (-1, True)])
def test_groups_are_consecutive_without_g_idx(group_size, desc_act):
    stored, expected = layer(group_size=group_size)
    del stored["x.g_idx"]
    assert torch.equal(load(stored, group_size=group_size, desc_act=desc_act)["x.weight"], expected)


def test_the_order_of_dynamic_patterns_does_not_matter():
    stored, expected = layer(bits=8)
    dynamic = {"+:.*": {"group_size": 16}, "+:x": {"bits": 8}, "-:y": {"bits": 2}}
    assert torch.equal(load(stored, dynamic=dynamic)["x.weight"], expected)


def test_other_tensors_pass_through():
    others = {"x.bias": torch.zeros(24), "y.weight": WEIGHT.bfloat16()}
    plain = load({**layer()[0], **others})
    assert plain.keys() == {"x.weight", *others}
    assert plain["y.weight"].dtype == torch.bfloat16
    assert all(torch.equal(plain[name], tensor) for name, tensor in others.items())


@pytest.mark.parametrize("settings", [None, {}])
def test_no_quantisation(settings):
    assert pick_reader(settings) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[({"quant_method": name}, name) for name in ("hqq", "modelopt", "quark", "fbgemm_fp8")],
        ({"quant_method": None, "load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": None}, "no quant_method"),
        ({"method": "qqq"}, "qqq"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"format": "bitblas"}, "bitblas"),
        ({"is_marlin_format": True}, "Marlin"),
        ({"checkpoint_format": "gptq", "format": "gptq_v2"}, "contradicts itself"),
        ({"bits": 2}, "bits=2"),
        ({"bits": 3}, "bits=3"),
        ({"bits": None}, "bits must be an integer"),
        ({"group_size": 0}, "group_size must be positive or -1"),
        ({"group_size": "128"}, "group_size must be an integer"),
        ({"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ({"adapter": {"name": "lora", "rank": 32}}, "EoRA"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"activation": {"format": "fp8"}}, "quantised activations"),
        ({"dynamic": {"mlp": {"bits": 3}}}, r"dynamic\['mlp'\].bits=3"),
        ({"dynamic": {"mlp": 8}}, "must be a dict"),
    ],
)
def test_other_quantisation_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        pick_reader({**SETTINGS, **changes})


@pytest.mark.parametrize(
    ("part", "change", "settings", "message"),
    [
        *[(part, None, {}, f"lacks x.{part}") for part in ("qweight", "qzeros", "scales")],
        ("g_idx", None, {"desc_act": True}, "x has no g_idx"),
        ("g_idx", None, {"dynamic": {"x": {"group_size": 40}}}, "x has no g_idx"),
        ("g_idx", torch.clone, {"bits": 8}, "does not fit bits=8"),
        ("g_idx", torch.clone, {"group_size": 16}, "does not fit bits=4, group_size=16"),
        ("g_idx", lambda part: part[:-8], {}, r"g_idx \[88\], which does not fit"),
        ("g_idx", lambda part: part + 1, {}, "x.g_idx names groups outside the 3"),
        ("g_idx", lambda part: part - 1, {}, "x.g_idx names groups outside the 3"),
        ("g_idx", torch.Tensor.float, {}, "x.g_idx is F32"),
        ("qweight", torch.t, {}, "does not fit"),
        ("qweight", torch.flatten, {}, "does not fit"),
        ("qweight", torch.Tensor.short, {}, "x.qweight is I16"),
        ("qzeros", lambda part: part[:1], {}, "does not fit"),
        ("scales", torch.Tensor.int, {}, "x.scales is I32"),
    ],
)
def test_broken_layers_are_refused(part, change, settings, message):
    stored, _ = layer()
    tensor = stored.pop(f"x.{part}")
    if change:
        stored[f"x.{part}"] = change(tensor)
    with pytest.raises(ValueError, match=message):
        load(stored, **settings)


def test_a_layer_stored_twice_is_refused():
    with pytest.raises(ValueError, match=r"x\.weight is stored both"):
        load({**layer()[0], "x.weight": WEIGHT})


def test_a_quantised_embedding_is_refused():
    with pytest.raises(ValueError, match="quantised embedding"):
        load({f"model.embed_tokens.{part}": tensor for part, tensor in quantize(WEIGHT)[0].items()})


def sample(engine):
    return engine.rollout(random_prompts(5, 20), max_new_tokens=3, ignore_eos=True, seed=0)


def replace_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings} if settings else config))


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("qwen3", True, {}),
        ("qwen2", False, {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"}),
        ("llama", False, {"desc_act": True, "lm_head": True, "dynamic": {"k_proj": {"bits": 8}, "up_proj": None}}),
    ],
)
def test_an_engine_runs_the_dequantised_model(make_engine, tmp_path, family, tied, options):
    model = tiny_model(family, tie_word_embeddings=tied)
    dequantised = save_gptq(model, tmp_path, **options)
    batch = sample(make_engine(tmp_path))
    assert_matches(dequantised, batch)
    assert gaps(model, batch).max() > 1e-3


def test_an_older_folder_with_its_own_settings_file_and_zero_biases(make_engine, tmp_path):
    dequantised = save_gptq(tiny_model(), tmp_path)
    replace_settings(tmp_path, None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name.removesuffix(".g_idx") for name in tensors if name.endswith(".g_idx")]:
        del tensors[f"{name}.g_idx"]
        tensors[f"{name}.bias"] = torch.zeros_like(tensors[f"{name}.scales"][0])
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(dequantised, sample(make_engine(tmp_path)))


def test_an_update_from_a_gptq_folder(make_engine, tmp_path):
    dequantised = save_gptq(tiny_model(seed=1), tmp_path, desc_act=True, sym=False)
    engine = make_engine(tiny_model())
    engine.update_weights_from_disk(tmp_path)
    assert_matches(dequantised, sample(engine))


@pytest.mark.parametrize(("changes", "message"), [({"quant_method": "hqq"}, "hqq"), ({"bits": 8}, "not fit bits=8")])
def test_a_refused_folder_neither_starts_nor_changes_an_engine(make_engine, tmp_path, changes, message):
    save_gptq(tiny_model(seed=1), tmp_path)
    replace_settings(tmp_path, {**SETTINGS, **changes})
    with pytest.raises(ValueError, match=message):
        make_engine(tmp_path)
    engine = make_engine(model := tiny_model())
    with pytest.raises(ValueError, match=message):
        engine.update_weights_from_disk(tmp_path)
    assert_matches(model, sample(engine))
