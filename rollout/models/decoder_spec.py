"""What our own decoder needs to know of a configuration, for the families that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout.common import checks
from rollout.kernels.gated_delta.reference import GatedDeltaShape
from rollout.layers.cache_spec import KVCacheSpec
from rollout.layers.rope import NO_ROPE, ROPE_TYPES, RopeSpec, read_rope, rope_parameters
from rollout.models.config import SIZES
from rollout.models.families import FAMILIES, VISION_FAMILIES
from rollout.models.families.family import Family, MoESpec, Norms, Scales


@dataclass(frozen=True)
class DecoderSpec:
    """Two are equal when the same weights mean the same function."""

    prefix: str  # of the weights' names
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP; 0 if every layer has experts
    attention: tuple[KVCacheSpec | GatedDeltaShape, ...]  # by layer
    moe: MoESpec | None
    gelu: bool  # its tanh approximation, in place of SiLU
    scales: Scales
    norms: Norms
    norm_eps: float
    norm_offset: int
    qk_norm: str | None  # as in `Family`
    output_gate: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope: tuple[RopeSpec, ...]  # by layer
    interleaved_rope: bool
    rope_axes: tuple[int, ...] | None  # for each frequency, whether it follows time, height or width in an image
    fused: tuple[str, ...]  # as in `Family`
    checkpoint_names: tuple[tuple[str, str], ...]  # likewise
    unused: tuple[str, ...]  # likewise

    @property
    def paged(self) -> tuple[KVCacheSpec, ...]:
        return tuple(layer for layer in self.attention if isinstance(layer, KVCacheSpec))

    @property
    def recurrent(self) -> tuple[GatedDeltaShape, ...]:
        return tuple(layer for layer in self.attention if isinstance(layer, GatedDeltaShape))

    def projection_width(self, layer: KVCacheSpec | GatedDeltaShape) -> int:
        if isinstance(layer, GatedDeltaShape):
            return layer.width
        return ((1 + self.output_gate) * layer.heads + 2 * layer.kv_heads) * layer.dim


def read_decoder(whole: Any) -> DecoderSpec | None:
    """From transformers' configuration. None if the model needs something that the decoder lacks."""
    vision = VISION_FAMILIES.get(whole.model_type)
    config = whole if vision is None else whole.text_config
    family = (vision and vision.text) or FAMILIES.get(config.model_type)
    if family is None or getattr(config, "is_heterogeneous", False):
        return None

    for name in (*SIZES, "num_key_value_heads", "max_position_embeddings"):
        if hasattr(config, name):  # a family with experts in every layer may have no intermediate_size
            checks.integer(f"the model's {name}", getattr(config, name), 1)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = checks.integer("the model's head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads, 2)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, not {dim}")

    activation = getattr(config, family.activation)
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    attention = _layers(config, family, KVCacheSpec(heads, kv_heads, dim))
    rope = _rope(config, family, attention, dim)
    gelu = activation == "gelu_pytorch_tanh" and family.recurrent is None
    if rope is None or not causal or not (gelu or activation in ("silu", "swish")):
        return None
    moe = _checked_moe(family.moe(config))
    if gelu and moe is not None:
        return None
    rope_axes = vision and vision.rope_axes and vision.rope_axes(config.rope_parameters, len(rope[0].frequencies))
    biases = family.biases(config)
    return DecoderSpec(
        prefix="model" if vision is None else vision.prefix,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=0 if moe is not None and all(moe.layers) else config.intermediate_size,
        attention=attention,
        moe=moe,
        gelu=gelu,
        scales=_checked_scales(config, family),
        norms=family.norms,
        norm_eps=checks.number("the model's rms_norm_eps", config.rms_norm_eps, 0, 1),
        norm_offset=int(family.zero_centered_norms),
        qk_norm=family.qk_norm,
        output_gate=family.output_gate,
        qkv_bias=biases.qkv,
        output_bias=biases.output,
        mlp_bias=biases.mlp,
        rope=rope,
        interleaved_rope=family.interleaved_rope,
        rope_axes=rope_axes or None,
        fused=family.fused,
        checkpoint_names=family.checkpoint_names,
        unused=family.unused,
    )


def _rope(config: Any, family: Family, layers: Sequence[object], dim: int) -> tuple[RopeSpec, ...] | None:
    """None if the decoder lacks it."""
    types = ["sliding_attention" if getattr(layer, "window", None) else "full_attention" for layer in layers]
    by_type = {}
    for layer_type in set(types):
        rope = rope_parameters(config, layer_type)
        factor = rope.get("partial_rotary_factor", 1)
        if rope.get("rope_type") not in ROPE_TYPES or (factor != 1 and not family.partial_rope):
            return None
        rotated = int(dim * checks.number("the model's partial_rotary_factor", factor, 0, 1, above=True))
        if rotated % 2 or not rotated:
            raise ValueError(
                f"partial_rotary_factor must leave an even part of a head's {dim} dimensions, not {rotated}"
            )
        by_type[layer_type] = read_rope(config, layer_type, rotated)
    used = family.rope_layers(config) or [1] * len(layers)
    if len(used) < len(layers):
        raise ValueError(f"the model says for only {len(used)} of its {len(layers)} layers whether they have RoPE")
    return tuple(
        by_type[layer_type] if has_rope else NO_ROPE for layer_type, has_rope in zip(types, used, strict=False)
    )


def _checked_scales(config: Any, family: Family) -> Scales:
    try:
        scales = family.scales(config)
    except (TypeError, ArithmeticError) as error:
        raise ValueError(f"the model's multipliers are not valid: {error}") from error
    for name, value in scales._asdict().items():
        if value is not None:
            checks.number(f"the model's multiplier or cap for {name}", value, 0, 1e30, above=not name.endswith("cap"))
    return scales


def _checked_moe(moe: MoESpec | None) -> MoESpec | None:
    if moe is None:
        return None
    checks.integer("the model's number of experts", moe.experts, 1, 2**15 - 1)
    checks.integer("the model's num_experts_per_tok", moe.top_k, 1, moe.experts)
    checks.integer("the size of the model's experts", moe.intermediate_size, 1)
    checks.integer("the size of the model's shared expert", moe.shared_size, 0)
    return moe if any(moe.layers) else None


def _checked_recurrent(shape: GatedDeltaShape) -> GatedDeltaShape:
    for name, size in zip(shape._fields, shape[:-1], strict=False):
        checks.integer(f"the {name} of the model's linear attention", size, 1)
    if shape.value_heads % shape.key_heads:
        raise ValueError(f"linear attention's {shape.value_heads} value heads are no multiple of its key heads")
    for dim in (shape.key_dim, shape.value_dim):
        if dim & (dim - 1) or dim > 256:
            raise ValueError(f"the heads of linear attention must be a power of two wide, up to 256, not {dim}")
    return shape


def _layers(config: Any, family: Family, full: KVCacheSpec) -> tuple[KVCacheSpec | GatedDeltaShape, ...]:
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
    layers: list[KVCacheSpec | GatedDeltaShape] = []
    known = ("full_attention", "linear_attention" if family.recurrent else "sliding_attention")
    for kind in checks.listing("the model's layer_types", kinds, count):
        if checks.choice("a layer type", kind, known) == "full_attention":
            layers.append(full)
        elif family.recurrent is not None:
            layers.append(_checked_recurrent(family.recurrent(config)))
        else:
            layers.append(replace(full, window=checks.integer("the model's sliding_window", window, 1)))
    if family.recurrent is not None and full not in layers:
        raise ValueError("every layer of the model is recurrent, and the engine needs one with attention")
    return tuple(layers)
