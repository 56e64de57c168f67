"""What our own decoder needs to know of a configuration, for the families that it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout import checks
from rollout.models.config import SIZES

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
# Where each keeps its language model, and the family of that unless its own configuration says.
VISION_FAMILIES = {
    "idefics3": ("model.text_model", None),
    "smolvlm": ("model.text_model", None),
    "qwen2_vl": ("model.language_model", "qwen2"),
    "qwen2_5_vl": ("model.language_model", "qwen2"),
    "qwen3_vl": ("model.language_model", "qwen3"),
}
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True)
class LayerCache:
    """The cache that one layer needs."""

    kv_heads: int
    dim: int
    window: int | None  # tokens that a query sees, itself included


class AttentionShape(NamedTuple):
    heads: int
    layers: tuple[LayerCache, ...]  # which differ only in their windows

    @property
    def kv_heads(self) -> int:
        return self.layers[0].kv_heads

    @property
    def dim(self) -> int:
        return self.layers[0].dim

    @property
    def reach(self) -> int | None:
        """The furthest that any layer looks back; None if one sees everything."""
        windows = [layer.window for layer in self.layers]
        return None if None in windows else max(window or 0 for window in windows)


class Mixture(NamedTuple):
    experts: int
    chosen: int  # for each token
    inner: int
    renormalize: bool
    layers: tuple[bool, ...]  # whether each has experts


@dataclass(frozen=True)
class DecoderSpec:
    """Two are equal when the same weights mean the same function."""

    prefix: str  # of the weights' names
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    attention: AttentionShape
    mixture: Mixture | None
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    rope_axes: tuple[int, ...] | None  # for each frequency, whether it follows time, height or width in an image

    def rope_table(self, context: int) -> torch.Tensor:
        """fp32 [context, dim]: cosines, then sines."""
        frequencies = torch.tensor(self.rope_frequencies, dtype=torch.float32, device="cpu")
        angles = torch.arange(context, dtype=torch.float32, device="cpu")[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_decoder(whole: Any) -> DecoderSpec | None:
    """None if the model needs something that the decoder lacks."""
    prefix, family = VISION_FAMILIES.get(whole.model_type, ("model", None))
    config = whole.text_config if whole.model_type in VISION_FAMILIES else whole
    if (family := family or config.model_type) not in FAMILIES or getattr(config, "is_heterogeneous", False):
        return None
    for name in (*SIZES, "num_key_value_heads", "max_position_embeddings"):
        checks.integer(f"the model's {name}", getattr(config, name), 1)
    heads, kv_heads, rope = config.num_attention_heads, config.num_key_value_heads, config.rope_parameters
    dim = checks.integer("the model's head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads, 2)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, not {dim}")
    usual = config.hidden_act in ("silu", "swish") and getattr(config, "is_causal", True)
    if not usual or rope["rope_type"] not in _ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        return None
    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and bool(config.attention_bias)
    frequencies, scale = _rope(config, dim)
    return DecoderSpec(
        prefix=prefix,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        attention=AttentionShape(heads, tuple(LayerCache(kv_heads, dim, each) for each in _windows(config, family))),
        mixture=_mixture(config, family),
        norm_eps=checks.number("the model's rms_norm_eps", config.rms_norm_eps, 0, 1),
        qk_norm=family.startswith("qwen3"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.mlp_bias),
        rope_frequencies=frequencies,
        rope_scale=scale,
        rope_axes=_rope_axes(whole.model_type, rope, dim // 2),
    )


def _mixture(config: Any, family: str) -> Mixture | None:
    indices = range(config.num_hidden_layers)
    if family == "mixtral":
        experts, inner, renormalize = config.num_local_experts, config.intermediate_size, True
        layers = tuple(True for _ in indices)
    elif family == "qwen3_moe" and config.num_experts:
        experts, inner, renormalize = config.num_experts, config.moe_intermediate_size, bool(config.norm_topk_prob)
        step = checks.integer("the model's decoder_sparse_step", config.decoder_sparse_step, 1)
        layers = tuple(index not in config.mlp_only_layers and (index + 1) % step == 0 for index in indices)
    else:
        return None
    checks.integer("the model's number of experts", experts, 1, 2**15 - 1)
    chosen = checks.integer("the model's num_experts_per_tok", config.num_experts_per_tok, 1, experts)
    inner = checks.integer("the size of the model's experts", inner, 1)
    return Mixture(experts, chosen, inner, renormalize, layers) if any(layers) else None


def _windows(config: Any, family: str) -> list[int | None]:
    count, window = config.num_hidden_layers, getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if family not in ("ministral", "qwen2", "qwen3") or config.model_type == "qwen3_vl_text":
        windowed = family not in ("llama", "qwen3") and window is not None
        implied = ["sliding_attention" if windowed else "full_attention"] * count
        # Its forward pass takes no notice of layer_types, but transformers' cache would forget what lies further back.
        if not windowed and kinds not in (None, implied):
            raise ValueError(f"layer_types contradicts a {family} model, whose layers are all alike")
        kinds = implied
    windows: list[int | None] = []
    for kind in checks.listing("the model's layer_types", kinds, count):
        sliding = checks.choice("a layer type", kind, ("full_attention", "sliding_attention")) == "sliding_attention"
        windows.append(checks.integer("the model's sliding_window", window, 1) if sliding else None)
    return windows


def _rope(config: Any, dim: int) -> tuple[tuple[float, ...], float]:
    """Frequencies, and the factor on sines and cosines."""
    rope, scale = config.rope_parameters, 1.0
    kind, theta = rope["rope_type"], checks.number("the model's rope_theta", rope["rope_theta"], 0, 1e30, above=True)
    if kind != "default" and rope.get("factor") is not None:
        checks.number("the model's RoPE factor", rope["factor"], 0, 1e30, above=True)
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
    return tuple(frequencies.tolist()), checks.number("the model's RoPE attention_factor", scale, 0, 1e30, above=True)


def _rope_axes(family: str, rope: dict[str, Any], frequencies: int) -> tuple[int, ...] | None:
    if family not in VISION_FAMILIES or not family.startswith("qwen"):
        return None
    given = rope.get("mrope_section", [24, 20, 20] if family == "qwen3_vl" else [16, 24, 24])
    sizes = [checks.integer("a size in mrope_section", size, 0) for size in checks.listing("mrope_section", given, 3)]
    if family == "qwen3_vl":  # in turns, and time takes what is left
        return tuple(index % 3 * (index < 3 * sizes[index % 3]) for index in range(frequencies))
    if sum(sizes) != frequencies:
        raise ValueError(f"the model's mrope_section {sizes} must add up to half of its head size, {frequencies}")
    return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
