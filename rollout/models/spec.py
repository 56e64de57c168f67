"""What the decoder needs to know of a transformers configuration, and which configurations it refuses."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout import checks

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class LayerCache:
    """The cache that one layer needs."""

    kv_heads: int
    dim: int
    window: int | None  # tokens that a query sees, itself included


@dataclass(frozen=True)
class ModelSpec:
    """Two specs are equal when the same weights mean the same function."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    layers: tuple[LayerCache, ...]
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    tied: bool = field(compare=False)
    max_context: int = field(compare=False)
    dtype: torch.dtype | None = field(compare=False)

    @property
    def kv_heads(self) -> int:
        return self.layers[0].kv_heads

    @property
    def dim(self) -> int:
        return self.layers[0].dim

    @property
    def windows(self) -> list[int | None]:
        """The distinct windows."""
        return list(dict.fromkeys(layer.window for layer in self.layers))

    @property
    def reach(self) -> int | None:
        """The furthest that any layer looks back; None if one sees everything."""
        return None if None in self.windows else max(window or 0 for window in self.windows)

    def rope_table(self, context: int) -> torch.Tensor:
        """fp32 [context, dim]: cosines, then sines."""
        frequencies = torch.tensor(self.rope_frequencies, dtype=torch.float32, device="cpu")
        angles = torch.arange(context, dtype=torch.float32, device="cpu")[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_spec(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> ModelSpec:
    """From the contents of a config.json."""
    config = _build_config(values, overrides)
    family = config.model_type
    for name in (*_SIZES, "num_key_value_heads", "max_position_embeddings"):
        checks.integer(f"the model's {name}", getattr(config, name), 1)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = checks.integer("the model's head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads, 2)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, not {dim}")
    checks.choice("the model's hidden_act", config.hidden_act, ("silu", "swish"))
    attention_bias = family in ("llama", "qwen3") and bool(config.attention_bias)
    frequencies, scale, max_context = _rope(config, dim)
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        layers=tuple(LayerCache(kv_heads, dim, window) for window in _windows(config)),
        norm_eps=checks.number("the model's rms_norm_eps", config.rms_norm_eps, 0, 1),
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.mlp_bias),
        rope_frequencies=frequencies,
        rope_scale=scale,
        tied=bool(config.tie_word_embeddings),
        max_context=max_context,
        dtype=config.dtype if isinstance(config.dtype, torch.dtype) else None,
    )


def _build_config(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    merged = copy.deepcopy({**values, **overrides})
    family = checks.choice("the model's model_type", merged.pop("model_type", None), FAMILIES)
    if merged.get("quantization_config"):
        raise ValueError("quantised checkpoints are not supported (the model has a quantization_config)")
    for architecture in checks.listing("the model's architectures", merged.get("architectures") or ()):
        if not str(architecture).endswith("ForCausalLM"):
            raise ValueError(f"{architecture} is not a causal language model, so it cannot generate")
    legacy = ("rope_scaling", "rope_theta", "torch_dtype", "head_dim")
    checks.known(
        "key in json_model_override_args", overrides, {*values, *legacy, *AutoConfig.for_model(family).to_dict()}
    )
    if missing := [name for name in _SIZES if name not in merged]:
        raise ValueError(f"the model's configuration lacks {', '.join(missing)}")

    # RoPE has an older and a newer spelling. An override in either must change what a file has in the other.
    rope, changed = _rope_parameters(values), _rope_parameters(overrides)
    if set(_ROPE_SPELLINGS) & set(overrides):  # even null, which turns scaling off
        rope = {name: value for name, value in rope.items() if name == "rope_theta"}
    for name in ("rope_scaling", "rope_theta"):
        merged.pop(name, None)
    merged["rope_parameters"] = {**rope, **changed} or None
    if "torch_dtype" in overrides and "dtype" not in overrides:
        merged.pop("dtype", None)
    if "layer_types" not in overrides:
        if {"use_sliding_window", "max_window_layers"} & set(overrides):
            merged.pop("layer_types", None)  # derived from what was overridden
        elif "num_hidden_layers" in overrides and isinstance(kinds := merged.get("layer_types"), list):
            count = checks.integer("the model's num_hidden_layers", overrides["num_hidden_layers"], 1)
            merged["layer_types"] = (kinds + kinds[-1:] * count)[:count]
    try:
        return AutoConfig.for_model(family, **merged)
    except Exception as error:  # transformers raises several types of its own
        raise ValueError(f"the model's configuration is not valid: {error}") from error


def _rope_parameters(source: Mapping[str, Any]) -> dict[str, Any]:
    """What one source says of RoPE, in the newer spelling."""
    old, new = (checks.mapping(f"the model's {name}", source.get(name) or {}) for name in _ROPE_SPELLINGS)
    rope = old or new
    if source.get("rope_theta") is not None:
        rope = {"rope_theta": source["rope_theta"], **rope}
    # Where the spellings disagree, transformers drops one of the values without a word.
    if any(part.get("rope_theta") not in (None, rope.get("rope_theta")) for part in (source, new)):
        given = {name: source[name] for name in ("rope_theta", *_ROPE_SPELLINGS) if source.get(name)}
        raise ValueError(f"the model's RoPE settings disagree about rope_theta: {given}; keep only rope_parameters")
    return rope


def _windows(config: Any) -> list[int | None]:
    count, window = config.num_hidden_layers, getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if config.model_type in ("llama", "mistral"):
        windowed = config.model_type == "mistral" and window is not None
        implied = ["sliding_attention" if windowed else "full_attention"] * count
        if kinds not in (None, implied):
            raise ValueError(f"layer_types contradicts a {config.model_type} model, whose layers are all alike")
        kinds = implied
    windows: list[int | None] = []
    for kind in checks.listing("the model's layer_types", kinds, count):
        sliding = checks.choice("a layer type", kind, ("full_attention", "sliding_attention")) == "sliding_attention"
        windows.append(checks.integer("the model's sliding_window", window, 1) if sliding else None)
    return windows


def _rope(config: Any, dim: int) -> tuple[tuple[float, ...], float, int]:
    """Frequencies, the factor on sines and cosines, and the longest context."""
    rope = config.rope_parameters
    kind = checks.choice("the model's rope_type", rope["rope_type"], _ROPE_TYPES)
    theta = checks.number("the model's rope_theta", rope["rope_theta"], 0, 1e30, above=True)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    if kind != "default" and rope.get("factor") is not None:
        checks.number("the model's RoPE factor", rope["factor"], 0, 1e30, above=True)
    context, scale = config.max_position_embeddings, 1.0
    with torch.device("cpu"):
        # "dynamic" changes nothing within max_position_embeddings, which is where the context ends.
        if kind in ("default", "dynamic"):
            frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        else:
            try:
                frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
            except (KeyError, TypeError, ArithmeticError) as error:
                raise ValueError(f"the model's {kind} RoPE parameters are not valid: {error}") from error
    if not frequencies.isfinite().all():
        raise ValueError(f"the model's RoPE parameters give frequencies that are not finite: {rope}")
    if kind == "yarn" and rope.get("factor"):
        context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
    scale = checks.number("the model's RoPE attention_factor", scale, 0, 1e30, above=True)
    return tuple(frequencies.tolist()), scale, context
