"""From the contents of a config.json and a user's overrides to a transformers configuration."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from rollout.common import checks

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_STAND_INS = {
    "intermediate_size": ("shared_expert_intermediate_size", "block_ff_dim"),
    "num_hidden_layers": ("layers_block_type", "hybrid_override_pattern"),
}
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
_LEGACY = ("rope_scaling", "rope_theta", "torch_dtype", "head_dim")
# Parts of the names of settings that trainers change, and that leave the function of the weights alone.
_IMMATERIAL = (
    "token_id",
    "drop",
    "cache",
    "dtype",
    "architectures",
    "name_or_path",
    "version",
    "label",
    "problem_type",
    "tie_",
    "output_attentions",
    "output_hidden",
    "output_router",
    "return_dict",
    "initializer",
    "loss",
    "jitter",
    "implementation",
)
# Models obey these even where their configuration's class does not declare them.
_UNDECLARED = ("model_type", "rope_parameters", "is_causal", "head_dim", "sliding_window", "per_layer_config")


def build_config(values: Mapping[str, Any], overrides: Mapping[str, Any], sized: bool) -> Any:
    """If `sized`, the sizes have their usual names, and one that is missing must not get transformers' default."""
    merged = _with_floats(copy.deepcopy(_merged(values, overrides)))
    family = checks.string("the model's model_type", merged.pop("model_type", None))
    if family not in CONFIG_MAPPING:
        raise ValueError(f"the model's model_type is {family!r:.80}, which the installed transformers does not know")
    for name in ("quantization_config", "attn_implementation", "_attn_implementation"):
        merged.pop(name, None)  # matters of the files, and of the machine that wrote them
    if overrides:
        defaults = AutoConfig.for_model(family)
        allowed = {*values, *_LEGACY, *defaults.to_dict(), *defaults.attribute_map}
        checks.known("key in json_model_override_args", overrides, allowed)
        inner = overrides.keys() & material_settings(defaults.get_text_config()) if "text_config" in values else ()
        if inner:
            raise ValueError(f"this model keeps {min(inner)} in its text_config, so override it there")
    missing = [name for name in SIZES if not merged.keys() & {name, *_STAND_INS.get(name, ())}]
    if sized and missing:
        raise ValueError(f"the model's configuration lacks {', '.join(missing)}")
    try:
        return AutoConfig.for_model(family, **merged)
    except Exception as error:  # transformers raises several types of its own
        raise ValueError(f"the model's configuration is not valid: {error}") from error


def material_settings(config: Any) -> dict[str, Any]:
    """Those that decide what the weights compute."""
    values = config.to_dict()
    known = getattr(type(config), "__dataclass_fields__", vars(config))
    return {
        name: material_settings(inner) if hasattr(inner := vars(config).get(name), "model_type") else values[name]
        for name in (*known, *_UNDECLARED)
        if name in values and not any(part in name for part in _IMMATERIAL)
    }


def declared_eos_ids(config: Mapping[str, Any], *others: Mapping[str, Any]) -> list[int]:
    """Every id that a model's configuration or any of the others calls EOS."""
    ids = []
    for declaration in (config, config.get("text_config") or {}, *others):
        declared: Any = declaration.get("eos_token_id")
        for token in declared if checks.is_listing(declared) else [] if declared is None else [declared]:
            ids.append(checks.integer("the model's eos_token_id", token))
    return [token for token in dict.fromkeys(ids) if token >= 0]


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        return (
            float(value["__float__"])
            if "__float__" in value
            else {key: _with_floats(each) for key, each in value.items()}
        )
    return [*map(_with_floats, value)] if isinstance(value, list) else value


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override also replaces what the file spells in another way, or has derived from the old value."""
    merged = {**values, **overrides}
    for name, value in overrides.items():
        if name.endswith("_config") and isinstance(value, Mapping) and isinstance(values.get(name), Mapping):
            merged[name] = _merged(values[name], value)
    rope, changed = _rope_parameters(values), _rope_parameters(overrides)
    if {"rope_theta", *_ROPE_SPELLINGS} & overrides.keys():
        if any(isinstance(each, Mapping) for each in rope.values()):
            if "rope_parameters" not in overrides:
                raise ValueError("this model has RoPE settings for each kind of layer: override rope_parameters")
            rope = {}
        elif set(_ROPE_SPELLINGS) & overrides.keys():  # even null, which turns scaling off
            rope = {name: value for name, value in rope.items() if name == "rope_theta" or name.startswith("mrope")}
        for name in ("rope_scaling", "rope_theta"):
            merged.pop(name, None)
        merged["rope_parameters"] = {**rope, **changed} or None
    if "torch_dtype" in overrides and "dtype" not in overrides:
        merged.pop("dtype", None)
    if "layer_types" not in overrides:
        if {"use_sliding_window", "max_window_layers"} & set(overrides):
            merged.pop("layer_types", None)
        elif "num_hidden_layers" in overrides and isinstance(kinds := merged.get("layer_types"), list):
            count = checks.integer("the model's num_hidden_layers", overrides["num_hidden_layers"], 1)
            merged["layer_types"] = (kinds + kinds[-1:] * count)[:count]
    return merged


def _rope_parameters(source: Mapping[str, Any]) -> dict[str, Any]:
    """What one source says of RoPE, in the newer of its two spellings."""
    old, new = (checks.mapping(f"the model's {name}", source.get(name) or {}) for name in _ROPE_SPELLINGS)
    rope = old or new
    if source.get("rope_theta") is not None:
        rope = {"rope_theta": source["rope_theta"], **rope}
    # Where the spellings disagree, transformers drops one of the values without a word.
    if any(part.get("rope_theta") not in (None, rope.get("rope_theta")) for part in (source, new)):
        given = {name: source[name] for name in ("rope_theta", *_ROPE_SPELLINGS) if source.get(name)}
        raise ValueError(f"the model's RoPE settings disagree about rope_theta: {given}; keep only rope_parameters")
    return rope
