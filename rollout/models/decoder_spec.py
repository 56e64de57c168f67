"""What our own decoder needs to know of a configuration, for the families that it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rollout.common import checks
from rollout.layers.cache_spec import KVCacheSpec
from rollout.layers.rope import ROPE_TYPES, read_rope
from rollout.models.config import SIZES
from rollout.models.families import FAMILIES, VISION_FAMILIES
from rollout.models.families.family import Family, MoESpec


@dataclass(frozen=True)
class DecoderSpec:
    """Two are equal when the same weights mean the same function."""

    prefix: str  # of the weights' names
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    attention: tuple[KVCacheSpec, ...]  # by layer
    moe: MoESpec | None
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    rope_axes: tuple[int, ...] | None  # for each frequency, whether it follows time, height or width in an image
    checkpoint_names: tuple[tuple[str, str], ...]  # as in `Family`


def read_decoder(whole: Any) -> DecoderSpec | None:
    """From transformers' configuration. None if the model needs something that the decoder lacks."""
    vision = VISION_FAMILIES.get(whole.model_type)
    config = whole if vision is None else whole.text_config
    family = (vision and vision.text) or FAMILIES.get(config.model_type)
    if family is None or getattr(config, "is_heterogeneous", False):
        return None

    for name in (*SIZES, "num_key_value_heads", "max_position_embeddings"):
        checks.integer(f"the model's {name}", getattr(config, name), 1)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = checks.integer("the model's head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads, 2)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, not {dim}")

    rope = config.rope_parameters
    usual = config.hidden_act in ("silu", "swish") and getattr(config, "is_causal", True)
    if not usual or rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        return None
    frequencies, scale = read_rope(config, dim)
    caches = tuple(KVCacheSpec(heads, kv_heads, dim, window) for window in _windows(config, family))
    biases = family.biases(config)
    return DecoderSpec(
        prefix="model" if vision is None else vision.prefix,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        attention=caches,
        moe=_checked_moe(family.moe(config)),
        norm_eps=checks.number("the model's rms_norm_eps", config.rms_norm_eps, 0, 1),
        qk_norm=family.qk_norm,
        qkv_bias=biases.qkv,
        output_bias=biases.output,
        mlp_bias=biases.mlp,
        rope_frequencies=frequencies,
        rope_scale=scale,
        rope_axes=vision.rope_axes(rope, dim // 2) if vision and vision.rope_axes else None,
        checkpoint_names=family.checkpoint_names,
    )


def _checked_moe(moe: MoESpec | None) -> MoESpec | None:
    if moe is None:
        return None
    checks.integer("the model's number of experts", moe.experts, 1, 2**15 - 1)
    checks.integer("the model's num_experts_per_tok", moe.top_k, 1, moe.experts)
    checks.integer("the size of the model's experts", moe.intermediate_size, 1)
    return moe if any(moe.layers) else None


def _windows(config: Any, family: Family) -> list[int | None]:
    """Each layer's sliding window, or None."""
    count = config.num_hidden_layers
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if family.sliding != "layer_types":
        windowed = family.sliding == "all" and window is not None
        implied = ["sliding_attention" if windowed else "full_attention"] * count
        # Its forward pass takes no notice of layer_types, but transformers' cache would forget what lies further back.
        if not windowed and kinds not in (None, implied):
            raise ValueError(f"layer_types contradicts a {config.model_type} model, whose layers are all alike")
        kinds = implied
    windows: list[int | None] = []
    for kind in checks.listing("the model's layer_types", kinds, count):
        sliding = checks.choice("a layer type", kind, ("full_attention", "sliding_attention")) == "sliding_attention"
        windows.append(checks.integer("the model's sliding_window", window, 1) if sliding else None)
    return windows
