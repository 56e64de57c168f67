"""Reads PEFT's modules, following the branches that their own forward methods take."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftMixedModel, PeftModel, PeftType
from peft.tuners import lora
from peft.tuners.lora.variants import DoraEmbeddingVariant, DoraLinearVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn

from weight_sync.sources.merge import Edit, LowRank, LowRanks, Rows, Shift
from weight_sync.sources.plain_lora import check_alpha, find_variant
from weight_sync.sources.shards import Sharded, own_class

Edits = dict[str, list[Edit]]
Find = Callable[[nn.Module, str], Any]  # a module's parameter, however it is sharded, or None

# Matched exactly: a subclass (AdaLoRA's, a quantised one, a user's own) computes something else.
_LAYERS = (lora.Linear, lora.Embedding, lora.ParamWrapper, TrainableTokensLayer)
_QLORA = "peft.tuners.lora.bnb", "Linear4bit"  # by name, because it exists only beside bitsandbytes


def make_config(settings: Mapping[str, Any]) -> PeftConfig:
    """From the contents of an adapter_config.json. PEFT would pass over what its installed release does not know."""
    check_alpha(settings)
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(settings.get("peft_type"))
    if kind is None:
        raise ValueError(f"the adapter's peft_type is {settings.get('peft_type')!r:.40}, which PEFT does not know")
    for name, kinds in ("r", int), ("lora_alpha", int | float), ("lora_dropout", int | float):
        if not isinstance(settings.get(name, 1), kinds):  # PEFT's own error would not name the setting
            raise ValueError(f"the adapter's {name} cannot be {settings[name]!r:.40}")
    known = {field.name for field in fields(kind) if field.init}
    unknown = find_variant(settings, besides=known)
    if unknown is not None:
        raise ValueError(f"the adapter has {unknown}, which the installed PEFT does not know")
    return kind(**{name: value for name, value in settings.items() if name in known})


def delegate(module: nn.Module, where: str) -> nn.Module | None:
    """The module that a PEFT wrapper hands its forward to, or None for a layer that `add_edits` reads."""
    kind = own_class(module)
    if kind in _LAYERS or (kind.__module__, kind.__name__) == _QLORA:
        return None
    if isinstance(module, PeftModel | PeftMixedModel):
        _check_methods(module.peft_config)
        return module.base_model
    if isinstance(module, BaseTuner):
        _check_methods(module.peft_config)
        return module.model
    if isinstance(module, TrainableTokensWrapper):
        return module.token_adapter
    if isinstance(module, ModulesToSaveWrapper):
        active = module.active_adapters
        if module.disable_adapters or not active or any(name not in module.modules_to_save for name in active):
            return module.original_module
        return module.modules_to_save[active[0]]
    raise ValueError(
        f"{where} is a {type(module).__module__}.{type(module).__name__}, which cannot be merged: "
        "only LoRA and DoRA on linear and embedding layers, LoRA on experts, and trainable tokens, can"
    )


def add_edits(layer: BaseTunerLayer, prefix: str, edits: Edits, find: Find) -> None:
    """Append what the layer's active adapters do to the edits of its weight and bias, whose names start `prefix`."""
    if layer.disable_adapters and layer.merged:
        raise ValueError(
            f"the adapters of {prefix}weight are merged and also disabled, so its next forward would rewrite it: "
            "call unmerge_adapter() first"
        )
    if layer.merged and isinstance(find(layer.get_base_layer(), "weight"), Sharded):
        raise ValueError(
            f"the adapters of {prefix}weight are merged, perhaps only into a gathered copy of that sharded weight: "
            "call unmerge_adapter() first. A push merges by itself"
        )
    if layer.disable_adapters or layer.merged:
        return
    for adapter in layer.active_adapters:
        if isinstance(layer, TrainableTokensLayer):
            _add_tokens(layer, adapter, prefix, edits, find)
        elif isinstance(layer, lora.ParamWrapper):
            _add_to_parameter(layer, adapter, prefix, edits, find)
        else:
            _add_lora(layer, adapter, prefix, edits, find)


def _check_methods(configs: Mapping[str, PeftConfig]) -> None:
    # Prompt learning and X-LoRA change the forward without a layer that would give them away.
    for adapter, config in configs.items():
        if config.peft_type not in (PeftType.LORA, PeftType.TRAINABLE_TOKENS):
            raise ValueError(
                f"adapter {adapter!r} uses {PeftType(config.peft_type).value}, which cannot be merged: "
                "only LoRA, DoRA and trainable tokens can"
            )


def _add_tokens(layer: TrainableTokensLayer, adapter: str, prefix: str, edits: Edits, find: Find) -> None:
    if adapter in layer.trainable_tokens_delta:
        rows = Rows(adapter, list(layer.token_indices[adapter]), find(layer.trainable_tokens_delta, adapter))
        edits.setdefault(prefix + "weight", []).append(rows)


def _add_to_parameter(layer: lora.ParamWrapper, adapter: str, prefix: str, edits: Edits, find: Find) -> None:
    """PEFT's `target_parameters`, by which it reaches experts and their routers."""
    if adapter in layer.lora_A:
        a, b = (find(factor[adapter], "weight") for factor in (layer.lora_A, layer.lora_B))
        edit: LowRank | LowRanks = LowRank(adapter, a, b, False, layer.scaling[adapter], None)
        if len(find(layer.get_base_layer(), layer.parameter_name).shape) == 3:
            # Older releases take every stack for [experts, in, out].
            edit = LowRanks(adapter, a, b, not getattr(layer, "_did_swap_in_out_features", False), edit.scale)
        edits.setdefault(prefix + layer.parameter_name, []).append(edit)


def _add_lora(layer: lora.LoraLayer, adapter: str, prefix: str, edits: Edits, find: Find) -> None:
    if adapter in layer.lora_A:
        up = layer.lora_B[adapter]
        a = find(layer.lora_A[adapter], "weight")
        b = find(up, "weight")
        shift = find(up, "bias")
        transposed = getattr(layer, "is_target_conv_1d_layer", False)
    elif adapter in layer.lora_embedding_A:
        a = find(layer.lora_embedding_A, adapter)
        b = find(layer.lora_embedding_B, adapter)
        shift = None
        transposed = True
    else:
        return
    where = f"adapter {adapter!r} of {prefix}weight"
    scale = layer.scaling[adapter]

    magnitude = None
    variant = layer.lora_variant.get(adapter)
    if variant is not None:
        if type(variant) not in (DoraLinearVariant, DoraEmbeddingVariant):
            raise ValueError(f"{where} uses {type(variant).__name__}, which cannot be merged: only LoRA and DoRA can")
        if prefix + "bias" in edits:
            raise ValueError(f"{where} uses DoRA on top of an adapter with lora_bias, which cannot be merged")
        magnitude = find(layer.lora_magnitude_vector[adapter], "weight")

    edits.setdefault(prefix + "weight", []).append(LowRank(adapter, a, b, transposed, scale, magnitude))
    if shift is not None:
        if find(layer.get_base_layer(), "bias") is None:
            raise ValueError(f"{where} uses lora_bias, but the layer has no bias to merge it into")
        edits.setdefault(prefix + "bias", []).append(Shift(adapter, shift, scale))
