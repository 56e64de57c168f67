"""Qwen2, which includes Qwen2.5, and Qwen3, each dense or with experts."""

from typing import Any

from rollout.common import checks
from rollout.models.families.family import Biases, Family, MoESpec, attention_biases


def qwen_moe(config: Any, shared_size: int = 0) -> MoESpec | None:
    if not config.num_experts:
        return None
    step = checks.integer("the model's decoder_sparse_step", config.decoder_sparse_step, 1)
    indices = range(config.num_hidden_layers)
    return MoESpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=bool(config.norm_topk_prob),
        layers=tuple(index not in config.mlp_only_layers and (index + 1) % step == 0 for index in indices),
        shared_size=shared_size,
        shared_gate=True,
    )


QWEN2 = Family(biases=lambda config: Biases(qkv=True), sliding="layer_types")
QWEN2_MOE = Family(
    biases=lambda config: Biases(qkv=bool(config.qkv_bias)),
    sliding="layer_types",
    moe=lambda config: qwen_moe(config, config.shared_expert_intermediate_size),
)
QWEN3 = Family(qk_norm="head", biases=attention_biases, sliding="layer_types")
QWEN3_MOE = Family(qk_norm="head", biases=attention_biases, sliding="all", moe=qwen_moe)
