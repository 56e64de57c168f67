"""DeepSeek-V3, which Moonlight is too, and GLM's small MoE: latent attention, and experts with sigmoid scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import transformers

from rollout.kernels.attention.reference import MAX_TAIL
from rollout.models.families.family import Family, MoESpec, Names, Scales
from rollout.models.mixers import AttentionSpec, LatentSpec

SHARED_EXPERTS = Names(shared_expert="mlp.shared_experts")


def sigmoid_moe(config: Any, layers: Sequence[bool], shared_size: int) -> MoESpec:
    # Releases of transformers differ in this, and the trainer's matrices can be shared only in their own dtype.
    in_fp32 = transformers.MODEL_MAPPING[type(config)]._keep_in_fp32_modules_strict or ()
    return MoESpec(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=bool(config.norm_topk_prob),
        layers=tuple(layers),
        shared_size=shared_size,
        sigmoid=True,
        groups=(config.n_group, config.topk_group),
        scale=config.routed_scaling_factor,
        fp32_router="gate.weight" in in_fp32,
    )


def deepseek_moe(config: Any) -> MoESpec:
    layers = [index >= config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    return sigmoid_moe(config, layers, config.moe_intermediate_size * config.n_shared_experts)


def _glm_moe(config: Any) -> MoESpec:
    layers = [kind == "sparse" for kind in config.mlp_layer_types[: config.num_hidden_layers]]
    return sigmoid_moe(config, layers, config.moe_intermediate_size * config.n_shared_experts)


def prediction_layers(config: Any) -> list[str]:
    """Those for multi-token prediction follow the last layer."""
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    return [f"model.layers.{config.num_hidden_layers + index}." for index in range(count)]


def _latent(config: Any, index: int, plain: AttentionSpec) -> LatentSpec:
    return LatentSpec(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        key_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
    )


def _scales(config: Any) -> Scales:
    """YaRN's `mscale_all_dim` applies to the cells that are not rotated, too."""
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return Scales(scores=scale)


def _fits_the_kernels(config: Any) -> bool:
    return not config.attention_bias and config.kv_lora_rank <= 512 and config.qk_rope_head_dim <= MAX_TAIL


DEEPSEEK_V3 = Family(
    supports=_fits_the_kernels,
    names=SHARED_EXPERTS,
    interleaved_rope=lambda config: bool(config.rope_interleave),
    scales=_scales,
    attention=_latent,
    moe=deepseek_moe,
    unused=prediction_layers,
)
GLM4_MOE_LITE = replace(DEEPSEEK_V3, moe=_glm_moe)
