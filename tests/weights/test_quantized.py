"""Quantised checkpoints other than GPTQ: each format against its own library, in an engine, and what is refused."""

import copy
import re
import shutil
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import zoo
from quantized_files import (
    awq_model,
    import_bitsandbytes,
    read_folder,
    read_plain,
    recorded,
    save_awq,
    save_bitsandbytes,
    save_compressed,
    save_fp8,
    save_mxfp4,
    write_folder,
)
from saving import adapted, edit_json, gap, save
from support import tiny_model
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from rollout.weights.checkpoint import Checkpoint
from rollout.weights.quantized import pick_reader

FP8 = {"num_bits": 8, "type": "float"}
BY_TOKEN = {**FP8, "strategy": "token", "dynamic": True}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts.down_proj"


def compressed(weights, inputs=None, *others):
    return lambda model, folder: save_compressed(
        model, folder, {"weights": weights, "input_activations": inputs}, *others
    )


def family(name, **options):
    return partial(zoo.build, name, **options)


RAGGED = partial(tiny_model, intermediate_size=90)  # which fills no whole word or block
CASES = {  # the format, the model and its writer
    "fp8": ("fp8", tiny_model, save_fp8),
    "fp8 ragged": ("fp8", RAGGED, partial(save_fp8, block=(48, 40))),
    "fp8 by tensor": ("fp8", tiny_model, partial(save_fp8, block=None)),
    "fp8 qwen3_moe": ("fp8", family("qwen3_moe"), save_fp8),
    "fp8 deepseek_v3": ("fp8", family("deepseek_v3"), save_fp8),
    "nf4": ("nf4", tiny_model, partial(save_bitsandbytes, use_double_quant=True)),
    "nf4 in bf16": ("nf4", tiny_model, partial(save_bitsandbytes, quant_storage="bfloat16", skip=["lm_head", DOWN])),
    "nf4 gpt2": ("nf4", family("gpt2"), save_bitsandbytes),
    "fp4": ("fp4", RAGGED, partial(save_bitsandbytes, quant_type="fp4")),
    "ct fp8 tensor": ("fp8", tiny_model, compressed({**FP8, "strategy": "tensor"}, {**FP8, "strategy": "tensor"})),
    "ct fp8": ("fp8", tiny_model, compressed({**FP8, "strategy": "channel"}, BY_TOKEN)),
    "ct fp8 block": ("fp8", RAGGED, compressed({**FP8, "strategy": "block", "block_structure": [48, 32]}, BY_TOKEN)),
    "ct fp8 weights only": ("fp8", tiny_model, compressed({**FP8, "strategy": "group", "group_size": 16})),
    "int4": ("int", tiny_model, compressed(INT4)),
    "int4 asymmetric": ("int", tiny_model, compressed({**INT4, "symmetric": False})),
    "int4 ragged": ("int", RAGGED, compressed({"num_bits": 4, "strategy": "channel", "symmetric": False})),
    "int8 ragged": ("int", RAGGED, compressed({"num_bits": 8, "strategy": "channel", "symmetric": False})),
    "int8 tensor": ("int", tiny_model, compressed({"num_bits": 8, "strategy": "tensor", "symmetric": False})),
    "int mixed": (
        "int",
        tiny_model,
        compressed(INT4, None, {"targets": ["re:.*down_proj"], "weights": {**INT4, "num_bits": 8, "symmetric": False}}),
    ),
    "awq": ("awq", awq_model, save_awq),
    "mxfp4": ("mxfp4", family("gpt_oss"), save_mxfp4),
}
ONE_OF_EACH = ["fp8", "nf4", "ct fp8", "int4 asymmetric", "awq", "mxfp4"]


class Saved(NamedTuple):
    folder: Path
    original: torch.nn.Module
    dequantised: torch.nn.Module


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def case(name):
        _, build, write = CASES[name]
        folder, model = tmp_path_factory.mktemp("quantized"), build()
        return Saved(folder, model, write(model, folder))

    return case


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("fp8 qwen3_moe", "fp8 deepseek_v3")])
def test_weights_are_exactly_those_that_the_formats_library_reads(case, name):
    folder, original, dequantised = case(name)
    checkpoint = Checkpoint(folder)
    expected, before = dict(dequantised.named_parameters()), dict(original.named_parameters())
    assert checkpoint.format == CASES[name][0]
    assert checkpoint.shapes == {name: tensor.shape for name, tensor in expected.items()}
    assert checkpoint.quantized_names == {name for name in expected if not torch.equal(expected[name], before[name])}
    assert len(checkpoint.quantized_names) >= 4
    torch.testing.assert_close({name: checkpoint.read(name) for name in expected}, expected, rtol=0, atol=0)


def test_a_plain_checkpoint_has_no_format(tmp_path):
    checkpoint = Checkpoint(save(tmp_path, tiny_model()))
    assert (checkpoint.format, checkpoint.quantized_names) == (None, frozenset())


@pytest.mark.parametrize("name", ["g_idx_int4", "g_idx_int8"])
def test_compressed_tensors_with_reordered_groups(name):
    stored, settings, plain = recorded(name)
    torch.testing.assert_close(read_plain(stored, settings), plain, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"x\.weight_g_idx names groups outside the 3"):
        read_plain({**stored, "x.weight_g_idx": stored["x.weight_g_idx"] - 1}, settings)
    del stored["x.weight_g_idx"]
    with pytest.raises(ValueError, match=r"lacks x\.weight_g_idx"):
        read_plain(stored, settings)


def test_shapes_choose_the_scheme_where_targets_name_only_classes(case):
    folder, _, dequantised = case("int mixed")
    stored, settings = read_folder(folder)
    for group in settings["config_groups"].values():
        group["targets"] = ["Linear"]
    torch.testing.assert_close(read_plain(stored, settings), dequantised.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "storage"),
    [((131, 257), 64, torch.uint8), ((3, 40, 96), 32, torch.float32), ((70, 128), 4096, torch.float16)],
)
def test_bitsandbytes_of_any_shape_and_blocksize(shape, blocksize, storage, nested):
    functional, settings = import_bitsandbytes(), {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    options = {"blocksize": blocksize, "compress_statistics": nested, "quant_storage": storage}
    with torch.compiler.set_stance("force_eager"):  # or odd sizes wait for a C++ compiler
        packed, state = functional.quantize_4bit(weight, quant_type="nf4", **options)
        expected = functional.dequantize_4bit(packed, state)
    stored = {"x.weight": packed, **{f"x.weight.{key}": part for key, part in state.as_dict(packed=True).items()}}
    assert torch.equal(read_plain(stored, settings)["x.weight"], expected)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_experts_in_one_tensor(scale_fmt):
    config = FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(quantizer).convert({EXPERTS: torch.randn(3, 32, 96) * torch.rand(3, 32, 1) ** 4})
    expected = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    torch.testing.assert_close(read_plain(stored, config.to_dict()), {EXPERTS: expected}, rtol=0, atol=0)


def test_fp8_with_the_older_name_for_its_one_scale(case):
    folder, _, dequantised = case("ct fp8 tensor")
    stored, _ = read_folder(folder)
    assert f"{UP}.input_scale" in stored
    plain = read_plain(stored, {"quant_method": "fp8", "activation_scheme": "static"})
    torch.testing.assert_close(plain, dequantised.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "model_impl"),
    [
        *[(name, impl) for name in (*ONE_OF_EACH, "fp8 qwen3_moe") for impl in ("auto", "transformers")],
        *[(name, "auto") for name in ("fp8 deepseek_v3", "nf4 in bf16", "nf4 gpt2", "fp4", "ct fp8 tensor")],
    ],
)
def test_an_engine_runs_the_dequantised_model(make_engine, case, name, model_impl):
    folder, original, dequantised = case(name)
    engine = make_engine(folder, model_impl=model_impl, dtype="float32")
    assert gap(engine, dequantised) < 1e-4
    assert gap(engine, original) > 1e-2


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_adapter_folder_over_a_quantised_base(make_engine, case, tmp_path, name):
    folder, _, dequantised = case(name)
    model = adapted(dequantised, target_modules=["q_proj", "o_proj"])
    edit_json(save(tmp_path, model) / "adapter_config.json", base_model_name_or_path=str(folder))
    engine = make_engine(tmp_path, dtype="float32")
    assert gap(engine, model) < 1e-4
    assert gap(engine, dequantised) > 1e-2


def changed(folder, into, name, change):
    """A copy of the folder in which one tensor is changed, or left out."""
    shutil.copytree(folder, into, dirs_exist_ok=True)
    stored, settings = read_folder(folder)
    tensor = stored.pop(name)
    write_folder(into, {**stored, name: change(tensor)} if change else stored, settings)
    return into


@pytest.mark.parametrize(
    ("name", "layer", "scale", "not_finite"),
    [
        ("fp8", UP, ".weight_scale_inv", torch.nan),
        ("nf4", UP, ".weight.nested_absmax", torch.inf),
        ("ct fp8", UP, ".weight_scale", torch.inf),
        ("int4 asymmetric", UP, ".weight_scale", torch.nan),
        ("awq", UP, ".scales", torch.nan),
        ("mxfp4", EXPERTS, "_scales", 255),
    ],
)
def test_an_update_takes_a_whole_folder_and_leaves_a_broken_one(
    make_engine, case, tmp_path, name, layer, scale, not_finite
):
    folder, _, dequantised = case(name)
    engine = make_engine(served := CASES[name][1](seed=1))
    for index, change in enumerate([None, lambda tensor: torch.full_like(tensor, not_finite)]):
        with pytest.raises(ValueError, match=re.escape(layer)):
            engine.update_weights_from_disk(changed(folder, tmp_path / str(index), layer + scale, change))
        assert gap(engine, served) < 1e-4
    engine.update_weights_from_disk(folder)
    assert gap(engine, dequantised) < 1e-4


def shorter(tensor):
    return tensor[:-1]


@pytest.mark.parametrize(
    ("name", "tensor", "change"),
    [
        *[("fp8", f"{UP}.weight", change) for change in (None, torch.Tensor.bfloat16, torch.flatten)],
        *[("fp8", f"{UP}.weight_scale_inv", change) for change in (None, torch.t, torch.Tensor.int)],
        *[("nf4", f"{UP}.weight", change) for change in (None, shorter, torch.Tensor.bfloat16, torch.t)],
        *[
            ("nf4", f"{UP}.weight.{part}", change)
            for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.bitsandbytes__nf4")
            for change in (None, shorter, torch.Tensor.int)
        ],
        *[("ct fp8", f"{UP}.weight", change) for change in (None, torch.Tensor.bfloat16)],
        *[("ct fp8", f"{UP}.weight_scale", change) for change in (None, torch.t, torch.Tensor.int)],
        *[
            ("int4 asymmetric", f"{UP}.weight_{part}", change)
            for part in ("packed", "scale", "zero_point", "shape")
            for change in (None, shorter, torch.Tensor.short)
        ],
        ("int mixed", f"{DOWN}.weight_zero_point", None),
        *[("awq", f"{UP}.qweight", change) for change in (None, torch.flatten, torch.Tensor.short)],
        *[
            ("awq", f"{UP}.{part}", change)
            for part in ("qzeros", "scales")
            for change in (None, shorter, torch.Tensor.short)
        ],
        *[
            ("mxfp4", f"{EXPERTS}_{part}", change)
            for part in ("blocks", "scales")
            for change in (None, lambda tensor: tensor[..., :-1], torch.Tensor.float)
        ],
    ],
)
def test_a_broken_tensor_is_named_before_any_weight_is_read(case, tmp_path, name, tensor, change):
    checkpoint = Checkpoint(changed(case(name).folder, tmp_path, tensor, change))
    with pytest.raises(ValueError, match=re.escape(tensor) + "( |$)"):
        _ = checkpoint.shapes


def test_packed_bytes_with_no_state_at_all_are_refused(case):
    stored, settings = read_folder(case("nf4").folder)
    with pytest.raises(ValueError, match=f"{UP}.weight is U8, but has none of the scales"):
        read_plain({name: part for name, part in stored.items() if not name.startswith(f"{UP}.weight.")}, settings)


def with_setting(settings, path, value):
    settings = inner = copy.deepcopy(settings)
    *outer, key = path.replace("GROUP", "config_groups.group_0").split(".")
    for step in outer:
        inner = inner[step]
    inner[key] = value
    return settings


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("fp8", "weight_block_size", [32, 32], r"weight_scale_inv has shape \[4, 3\], where .* \[2, 3\]"),
        ("nf4", "bnb_4bit_quant_type", "fp4", "lacks .*bitsandbytes__fp4"),
        ("int4", "GROUP.weights.symmetric", False, "lacks .*weight_zero_point"),
        ("int4", "GROUP.weights.num_bits", 8, "weight_packed has shape"),
        ("int4 asymmetric", "GROUP.weights.symmetric", True, "weight_zero_point contradicts"),
        ("awq", "group_size", 32, "qzeros has shape"),
    ],
)
def test_tensors_that_contradict_the_settings_are_refused(case, name, path, value, message):
    stored, settings = read_folder(case(name).folder)
    with pytest.raises(ValueError, match=message):
        read_plain(stored, with_setting(settings, path, value))


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("fp8", "expert_dtype", "fp4", "expert_dtype='fp4'"),
        ("fp8", "weight_block_size", [128], "weight_block_size has 1 entries"),
        ("fp8", "weight_block_size", [128, 0], "weight_block_size must be at least 1"),
        ("nf4", "load_in_8bit", True, "bitsandbytes in 8 bits"),
        ("nf4", "bnb_4bit_quant_type", "int4", "int4"),
        *[("awq", "version", packing, packing) for packing in ("gemv", "gemv_fast", "marlin")],
        ("awq", "format", "llm-awq", "llm-awq"),
        ("awq", "backend", "llm-awq", "llm-awq"),
        ("awq", "bits", 8, "bits=8"),
        ("awq", "zero_point", False, "zero_point=False"),
        *[
            ("int4", path, kind, kind)
            for path in ("format", "GROUP.format")
            for kind in ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "int-quantized", "marlin-24", "dense")
        ],
        ("int4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "transforms"),
        ("int4", "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("int4", "kv_cache_scheme", FP8, "kv_cache_scheme"),
        ("int4", "quantization_status", "calibration", "calibration"),
        ("int4", "config_groups.other", {"weights": FP8, "format": "float-quantized"}, "all FP8 or all integers"),
        ("int4", "GROUP.targets", ["re:("], "no regular expression"),
        ("int4", "GROUP.weights", None, "weights must be a dict"),
        ("int4", "GROUP.weights.num_bits", 3, "num_bits=3"),
        ("int4", "GROUP.weights.strategy", "tensor_group", "tensor_group"),
        ("int4", "GROUP.input_activations", {"num_bits": 4}, "input_activations.num_bits=4"),
        ("ct fp8", "GROUP.output_activations", FP8, "output_activations"),
        ("ct fp8", "GROUP.weights.symmetric", False, "symmetric=False"),
        ("ct fp8", "GROUP.weights.actorder", "group", "actorder"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(case, name, path, value, message):
    settings = Checkpoint(case(name).folder).quantization
    with pytest.raises(ValueError, match=message):
        pick_reader(with_setting(settings, path, value))
