"""Gemma 4, whose layers differ in their heads, may read an earlier layer's cache, and may have inputs of their own."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import transformers

from rollout.models.families.family import Family, MoESpec, PerLayerInputs, Scales, VisionFamily, attention_biases
from rollout.models.families.gemma import GEMMA2
from rollout.models.mixers import AttentionSpec


def _first_sharing(config: Any) -> int:
    return int(config.num_hidden_layers - config.num_kv_shared_layers)


@lru_cache(1)
def _full_layers_see_whole_images() -> bool:
    """In most releases of transformers only the sliding layers do, but the trainer follows the installed one."""
    config = transformers.Gemma4TextConfig(use_bidirectional_attention="vision", attn_implementation="eager")
    with torch.device("cpu"):
        one_image = torch.ones(1, 2, dtype=torch.long)
        masks = transformers.Gemma4ForConditionalGeneration.create_masks_for_generate(
            config, torch.zeros(1, 2, 1), None, None, None, mm_token_type_ids=one_image
        )
    return not masks["full_attention"].any()


def _attention(config: Any, index: int, plain: AttentionSpec) -> AttentionSpec:
    cache, kind = plain.cache, config.layer_types[index]
    keys_as_values = config.attention_k_eq_v and cache.window is None
    if cache.window is None and hasattr(type(config), "global_head_dim"):  # before transformers had per_layer_config
        kv_heads = config.num_global_key_value_heads if keys_as_values else cache.kv_heads
        cache = replace(cache, dim=config.global_head_dim or cache.dim, kv_heads=kv_heads)
    source = None
    if index >= _first_sharing(config):
        source = max(earlier for earlier in range(_first_sharing(config)) if config.layer_types[earlier] == kind)
    bidirectional = config.use_bidirectional_attention == "vision"
    return replace(
        plain,
        cache=cache,
        value_norm=True,
        keys_as_values=keys_as_values,
        source=source,
        bidirectional_images=bidirectional and (cache.window is not None or _full_layers_see_whole_images()),
    )


def _mlp_sizes(config: Any) -> list[int]:
    doubled = (
        config.use_double_wide_mlp and index >= _first_sharing(config) for index in range(config.num_hidden_layers)
    )
    return [config.intermediate_size * (2 if wide else 1) for wide in doubled]


def _moe(config: Any) -> MoESpec | None:
    if not config.enable_moe_block:
        return None
    return MoESpec(
        experts=config.num_experts,
        top_k=config.top_k_experts,
        intermediate_size=config.moe_intermediate_size,
        renormalize=True,
        layers=(True,) * config.num_hidden_layers,
        beside_mlp=True,
    )


def _per_layer_inputs(config: Any) -> PerLayerInputs | None:
    size = config.hidden_size_per_layer_input
    return PerLayerInputs(config.vocab_size_per_layer_input, size) if size else None


def _media_as_padding(config: Any) -> dict[int, int]:
    """Also where such a token was sampled, and so has no media to stand for."""
    text, media = config.text_config, (config.image_token_id, config.video_token_id, config.audio_token_id)
    return {token: text.pad_token_id or 0 for token in media if token is not None and token < text.vocab_size}


def _unused(config: Any) -> list[str]:
    """Checkpoints have keys and values for the layers that use another's."""
    return [
        f"{prefix}.layers.{index}.self_attn.{name}."
        for prefix in ("model", "model.language_model")
        for index in range(_first_sharing(config), config.num_hidden_layers)
        for name in ("k_proj", "v_proj", "k_norm")
    ]


def _supports(config: Any) -> bool:
    has_sources = set(config.layer_types[: max(_first_sharing(config), 0)]) == set(config.layer_types)
    embeds_all = not config.hidden_size_per_layer_input or config.vocab_size_per_layer_input >= config.vocab_size
    return config.use_bidirectional_attention != "all" and has_sources and embeds_all


GEMMA4 = Family(
    supports=_supports,
    norms=GEMMA2.norms,
    qk_norm="head",
    activation=GEMMA2.activation,
    scales=lambda config: Scales(config.hidden_size**0.5, scores=1.0, logit_cap=config.final_logit_softcapping or 0.0),
    biases=attention_biases,
    sliding="layer_types",
    per_layer_settings=frozenset({"head_dim", "num_key_value_heads"}),
    attention=_attention,
    mlp_sizes=_mlp_sizes,
    layer_gains=True,
    per_layer_inputs=_per_layer_inputs,
    moe=_moe,
    unused=_unused,
)
GEMMA4_VL = VisionFamily("model.language_model", GEMMA4, token_aliases=_media_as_padding)
