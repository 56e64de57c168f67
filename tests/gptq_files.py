"""GPTQ checkpoints of small models, by rounding to the nearest level."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file


def pack(levels, bits):
    """[rows, n] to words [rows, n * bits / 32], still in int64."""
    padded = torch.nn.functional.pad(levels.long(), (0, -levels.shape[1] % (32 // bits)))
    return (padded.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)


def quantize(weight, bits=4, group_size=32, desc_act=False, sym=True, checkpoint_format="gptq"):
    """A layer's four parts, as GPTQModel stores them, and the fp32 weight that they stand for."""
    weight, top, inputs = weight.detach().float(), 2**bits - 1, weight.shape[1]
    g_idx = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if desc_act:
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    groups = [weight[:, g_idx == group] for group in g_idx.unique()]
    low = torch.stack([group.amin(1).clamp(max=0) for group in groups], 1)  # [out, groups]
    high = torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    scales = ((2 * high.maximum(-low) if sym else high - low) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, top)
    levels = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, top)
    parts = {
        "qweight": pack(levels, bits).T.int(),
        "qzeros": pack(zeros.T - int(checkpoint_format == "gptq"), bits).int(),
        "scales": scales.T,
        "g_idx": g_idx.int(),
    }
    return {name: part.contiguous() for name, part in parts.items()}, (levels - zeros[:, g_idx]) * scales[:, g_idx]


@torch.no_grad()
def save_gptq(
    model, folder, bits=4, group_size=32, desc_act=False, sym=True, checkpoint_format="gptq", lm_head=False, dynamic=()
):
    """Returns a copy of the model that holds the dequantised weights.

    `dynamic` maps how layers' names end to their own options, or to None to leave them plain.
    """
    model, folder, dynamic = copy.deepcopy(model), Path(folder), dict(dynamic)
    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    options["checkpoint_format"] = checkpoint_format
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        assert not lm_head, "a tied head cannot be quantised"
        del tensors["lm_head.weight"]
    for name, layer in model.named_modules():
        own = next((own for end, own in dynamic.items() if name.endswith(end)), {})
        if isinstance(layer, torch.nn.Linear) and own is not None and (lm_head or name != "lm_head"):
            parts, weight = quantize(tensors.pop(f"{name}.weight"), **{**options, **own})
            tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
            layer.weight.copy_(weight)

    settings = {"quant_method": "gptq", **options, "lm_head": lm_head, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    if dynamic:
        settings["dynamic"] = {f"{'-' if own is None else '+'}:.*{end}$": own or {} for end, own in dynamic.items()}
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model
