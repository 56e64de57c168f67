"""What our own decoder needs to know of a configuration, for the families that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout.common import checks
from rollout.kernels.operands import Activation
from rollout.layers.cache_spec import KVCacheSpec, StateSpec
from rollout.layers.rope import NO_ROPE, ROPE_TYPES, RopeSpec, read_rope, rope_parameters
from rollout.models.config import SIZES
from rollout.models.families import FAMILIES, VISION_FAMILIES
from rollout.models.families.family import Biases, Family, MoESpec, Names, Norms, PerLayerInputs, Scales
from rollout.models.mixers import AttentionSpec, LatentSpec, Mixer, Paged, Recurrent

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "relu2": "relu2"}
_WIDEST_HEAD = 512


@dataclass(frozen=True)
class DecoderSpec:
    """Two are equal when the same weights mean the same function. Fields with no comment are as in `Family`."""

    prefix: str  # of the weights' names
    vocab_size: int
    hidden_size: int
    attention: tuple[Mixer | None, ...]  # by layer
    intermediate_size: tuple[int, ...]  # by layer, of its dense MLP; 0 if it has none
    moe: MoESpec | None
    per_layer_inputs: PerLayerInputs | None
    token_aliases: tuple[tuple[int, int], ...]  # as in `VisionFamily`
    layer_gains: bool
    activation: Activation
    scales: Scales
    names: Names
    norms: Norms
    norm_eps: float
    norm_offset: int  # added to the norms' weights
    biases: Biases
    rope: tuple[RopeSpec, ...]  # by layer
    interleaved_rope: bool
    rope_axes: tuple[int, ...] | None  # for each frequency, whether it follows time, height or width in an image
    fused_qkv: bool
    checkpoint_names: tuple[tuple[str, str], ...]
    unused: tuple[str, ...]

    @property
    def cached_layers(self) -> list[int]:
        """Those with pages of their own."""
        paged = {index: mixer for index, mixer in enumerate(self.attention) if isinstance(mixer, Paged)}
        return [index for index, mixer in paged.items() if isinstance(mixer, LatentSpec) or mixer.source is None]

    @property
    def paged(self) -> tuple[KVCacheSpec, ...]:
        return tuple(mixer.cache for index in self.cached_layers if isinstance(mixer := self.attention[index], Paged))

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """Of the recurrent layers."""
        return tuple(part for mixer in self.attention if isinstance(mixer, Recurrent) for part in mixer.states)

    @property
    def bidirectional_images(self) -> bool:
        return any(isinstance(mixer, AttentionSpec) and mixer.bidirectional_images for mixer in self.attention)


def read_decoder(whole: Any) -> DecoderSpec | None:
    """From transformers' configuration. None if the model needs something that the decoder lacks."""
    vision = VISION_FAMILIES.get(whole.model_type)
    config = whole if vision is None else whole.text_config
    family = (vision and vision.text) or FAMILIES.get(config.model_type)
    if family is None or not set(getattr(config, "per_layer_attributes", None) or ()) <= family.per_layer_settings:
        return None
    for name in (*SIZES, "max_position_embeddings"):
        if hasattr(config, name):  # a family with experts in every layer may have no intermediate_size
            checks.integer(f"the model's {name}", getattr(config, name), 1)
    activation = _ACTIVATIONS.get(family.activation(config))
    # Where that activation is the family's own, its MLP has no gate.
    if activation is None or (activation == "relu2") != (family.names.gate_up == ("up_proj",)):
        return None
    if not getattr(config, "is_causal", True) or not family.supports(config):
        return None
    attention = _mixers(config, family)
    rope = _rope(config, family, attention)
    if rope is None or any(isinstance(each, AttentionSpec) and each.cache.dim > _WIDEST_HEAD for each in attention):
        return None
    moe = _checked_moe(family.moe(config))
    routed = (False,) * len(attention) if moe is None else moe.layers
    mlp_sizes = family.mlp_sizes(config) or [0 if has_experts else config.intermediate_size for has_experts in routed]
    rope_axes = None
    if vision is not None and vision.rope_axes is not None:
        frequencies = max(len(each.frequencies) for each in rope)
        rope_axes = vision.rope_axes(config.rope_parameters, frequencies)
    return DecoderSpec(
        prefix="model" if vision is None else vision.prefix,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        attention=attention,
        intermediate_size=tuple(mlp_sizes),
        moe=moe,
        per_layer_inputs=family.per_layer_inputs(config),
        token_aliases=() if vision is None else tuple(vision.token_aliases(whole).items()),
        layer_gains=family.layer_gains,
        activation=activation,
        scales=_checked_scales(config, family),
        names=family.names,
        norms=family.norms,
        norm_eps=checks.number(f"the model's {family.norm_eps}", getattr(config, family.norm_eps), 0, 1),
        norm_offset=int(family.zero_centered_norms),
        biases=family.biases(config),
        rope=rope,
        interleaved_rope=family.interleaved_rope(config),
        rope_axes=rope_axes,
        fused_qkv=family.fused_qkv,
        checkpoint_names=family.checkpoint_names,
        unused=tuple(family.unused(config)),
    )


def _mixers(config: Any, family: Family) -> tuple[Mixer | None, ...]:
    recurrent = None if family.recurrent is None else family.recurrent(config)
    mixers: list[Mixer | None] = []
    for index, kind in enumerate(_layer_types(config, family)):
        if kind in ("full_attention", "attention", "sliding_attention"):
            own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
            plain = AttentionSpec(_cache(own, windowed=kind == "sliding_attention"), family.qk_norm)
            mixers.append(family.attention(config, index, plain))
        else:
            mixers.append(None if kind in ("mlp", "moe") else recurrent)
    if not any(isinstance(mixer, Paged) for mixer in mixers):
        raise ValueError("every layer of the model is recurrent, and the engine needs one with attention")
    return tuple(mixers)


def _layer_types(config: Any, family: Family) -> list[str]:
    kinds = getattr(config, "layer_types", None)
    if family.sliding != "layer_types":
        windowed = family.sliding == "all" and getattr(config, "sliding_window", None) is not None
        implied = ["sliding_attention" if windowed else "full_attention"] * config.num_hidden_layers
        # Its forward pass takes no notice of layer_types, but transformers' cache would forget what lies further back.
        if not windowed and kinds not in (None, implied):
            raise ValueError(f"layer_types contradicts a {config.model_type} model, whose layers are all alike")
        kinds = implied
    listed = checks.listing("the model's layer_types", kinds, config.num_hidden_layers)
    return [checks.choice("a layer type", kind, family.layer_types) for kind in listed]


def _cache(config: Any, windowed: bool) -> KVCacheSpec:
    heads = config.num_attention_heads
    kv_heads = checks.integer("the model's num_key_value_heads", config.num_key_value_heads, 1)
    dim = checks.integer("the model's head_dim", getattr(config, "head_dim", None) or config.hidden_size // heads, 2)
    if heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    if dim % 2:
        raise ValueError(f"head_dim must be even for rotary positions, not {dim}")
    window = checks.integer("the model's sliding_window", config.sliding_window, 1) if windowed else None
    return KVCacheSpec(heads, kv_heads, dim, window)


def _rope(config: Any, family: Family, mixers: Sequence[Mixer | None]) -> tuple[RopeSpec, ...] | None:
    """None if the decoder lacks it."""
    used = family.rope_layers(config) or [1] * len(mixers)
    if len(used) < len(mixers):
        raise ValueError(f"the model says for only {len(used)} of its {len(mixers)} layers whether they have RoPE")
    rotating = [mixer if has_rope else None for mixer, has_rope in zip(mixers, used, strict=False)]
    ropes = {mixer: _layer_rope(config, family, mixer) for mixer in set(rotating) if isinstance(mixer, Paged)}
    known: dict[object, RopeSpec] = {mixer: rope for mixer, rope in ropes.items() if rope is not None}
    return tuple(known.get(mixer, NO_ROPE) for mixer in rotating) if len(known) == len(ropes) else None


def _layer_rope(config: Any, family: Family, mixer: Paged) -> RopeSpec | None:
    layer_type = "full_attention" if mixer.cache.window is None else "sliding_attention"
    rope = rope_parameters(config, layer_type)
    factor = checks.number("the model's partial_rotary_factor", rope.get("partial_rotary_factor", 1), 0, 1, above=True)
    if rope.get("rope_type") == "proportional":  # which spans the whole head, with some frequencies zero
        factor = 1
    if rope.get("rope_type") not in ROPE_TYPES or (factor != 1 and not family.partial_rope):
        return None
    dim = mixer.rotary_dim if isinstance(mixer, LatentSpec) else mixer.cache.dim
    rotated = int(dim * factor)
    if rotated % 2 or not rotated:
        raise ValueError(f"partial_rotary_factor must leave an even part of a head's {dim} dimensions, not {rotated}")
    spec = read_rope(config, layer_type, rotated)
    return spec if 2 * len(spec.frequencies) == rotated else None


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
    groups = checks.integer("the model's n_group", moe.groups[0], 1)
    allowed = checks.integer("the model's topk_group", moe.groups[1], 1, groups)
    if groups > 1 and (moe.experts % groups or moe.experts < 2 * groups):
        raise ValueError(f"the model's {moe.experts} experts do not make {groups} equal groups of two or more")
    checks.integer("the model's num_experts_per_tok", moe.top_k, 1, moe.experts // groups * allowed)
    checks.integer("the size of the model's experts", moe.intermediate_size, 1)
    checks.integer("the size of the model's shared expert", moe.shared_size, 0)
    checks.number("the model's routed_scaling_factor", moe.scale, 0, 1e30, above=True)
    for name, value in () if moe.clamp is None else moe.clamp._asdict().items():
        checks.number(f"the model's swiglu_{name}", value, 0, 1e30, above=True)
    return moe if any(moe.layers) else None
