"""Quantised checkpoints of small models, written by the formats' own libraries.

Each `save_*` returns a copy of the model with the weights that the library itself reads back, in fp32.

weights/quantized_layers.safetensors has what the installed releases cannot write, as stored (CASE/stored/NAME) and as
its writer dequantised it (CASE/plain/NAME), with each case's quantization_config in the metadata: the projections of
`awq_model()` from AutoAWQ 0.2.9, and two layers with a g_idx from compressed-tensors 0.13.0.
"""

import copy
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.pytorch_utils import Conv1D

from rollout.weights.checkpoint import Checkpoint

RECORDED = safe_open(Path(__file__).parent / "weights" / "quantized_layers.safetensors", framework="pt")


def recorded(case):
    """Its stored tensors, its settings and its plain weights."""
    names = RECORDED.keys()
    stored, plain = (
        {name.split("/")[-1]: RECORDED.get_tensor(name) for name in names if name.startswith(f"{case}/{kind}/")}
        for kind in ("stored", "plain")
    )
    return stored, json.loads(RECORDED.metadata()[case]), plain


def read_folder(folder):
    """Its tensors and its quantization_config."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return tensors, json.loads((folder / "config.json").read_text()).get("quantization_config")


def write_folder(folder, tensors, settings):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**config, "quantization_config": settings}))


def read_plain(stored, settings):
    """What the engine reads from a folder with these tensors and this quantization_config."""
    with tempfile.TemporaryDirectory() as path:
        write_folder(Path(path), stored, settings)
        checkpoint = Checkpoint(Path(path))
        plain = {name: checkpoint.read(name).clone() for name in checkpoint.shapes}
    assert {name: tensor.shape for name, tensor in plain.items()} == checkpoint.shapes
    return plain


def with_weights(model, weights):
    model = copy.deepcopy(model)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def import_bitsandbytes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # on import it asks the hub for a kernel
        from bitsandbytes import functional
    return functional


def save_bitsandbytes(model, folder, quant_type="nf4", skip=None, **options):
    dequantize_4bit = import_bitsandbytes().dequantize_4bit
    options = {f"bnb_4bit_{key}": value for key, value in {"quant_type": quant_type, **options}.items()}
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip, **options)
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        packed = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map="cpu")
        packed.save_pretrained(folder)
    weights = {}
    for name, parameter in packed.named_parameters():
        if hasattr(parameter, "quant_state"):
            weight = dequantize_4bit(parameter.data, parameter.quant_state)
            weights[name] = weight.T if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) else weight
    return with_weights(model, weights)


def save_fp8(model, folder, block=(16, 32)):
    """By transformers' quantiser, with each expert apart. It takes only whole blocks, so edges are padded."""
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    model.save_pretrained(folder)
    plain, _ = read_folder(folder)
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name and name.endswith(".weight")]:
        rows, columns = plain[name].shape
        padded = F.pad(plain[name], (0, -columns % block[1], 0, -rows % block[0])) if block else plain[name]
        parts = Fp8Quantize(quantizer).convert({name: padded})
        plain[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values())[:rows, :columns]
        stored.update({**parts, name: parts[name][:rows, :columns]})
    write_folder(folder, plain, None)
    dequantised = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder))  # not a view of the file
    write_folder(folder, stored, quantizer.quantization_config.to_dict())
    return dequantised


def save_compressed(model, folder, *schemes):
    """Each scheme is one of the config_groups, and by default targets every Linear but the head."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {f"group_{index}": {"targets": ["Linear"], **scheme} for index, scheme in enumerate(schemes)}
    packed = copy.deepcopy(model)
    apply_quantization_config(packed, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = {name: module for name, module in packed.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    packed.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(packed)
    return with_weights(model, {f"{name}.weight": layer.weight for name, layer in layers.items()})


def _calibrate(layer):
    """From each block's least and greatest weight."""
    from compressed_tensors.quantization.utils import calculate_qparams

    args, weight = layer.quantization_scheme.weights, layer.weight.detach()
    by_row = (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else args.block_structure or by_row
    least, greatest = (sign * F.max_pool2d(sign * weight[None], tuple(block), ceil_mode=True) for sign in (-1, 1))
    for name, values in zip(
        ("weight_scale", "weight_zero_point"), calculate_qparams(least, greatest, args), strict=True
    ):
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(values.view(getattr(layer, name).shape))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.5)


def awq_model(seed=0):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return tiny_model("llama", seed, **sizes)


def save_awq(model, folder):
    """The model is an `awq_model()`, whose projections the recorded ones replace."""
    stored, settings, plain = recorded("awq")
    model.save_pretrained(folder)
    others = {name: tensor for name, tensor in read_folder(folder)[0].items() if name not in plain}
    write_folder(folder, {**others, **stored}, settings)
    return with_weights(model, plain)


def save_mxfp4(model, folder):
    """The experts are random bytes, because transformers' writer needs a GPU. Its reader says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model.save_pretrained(folder)
    stored, plain = read_folder(folder)[0], {}
    seed = int(model.lm_head.weight.detach().abs().sum() * 1000)  # so that two models differ in their experts too
    random = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.uint8}
    for name in [name for name in stored if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), **random)
        scales = stored[f"{name}_scales"] = torch.randint(120, 125, blocks.shape[:-1], **random)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    write_folder(folder, stored, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return with_weights(model, plain)
