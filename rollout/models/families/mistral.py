"""Mistral, Ministral and Mixtral."""

from typing import Any

from rollout.models.families.family import Family, MoESpec


def _moe(config: Any) -> MoESpec:
    return MoESpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        layers=(True,) * config.num_hidden_layers,
    )


MISTRAL = Family(sliding="all")
MINISTRAL = Family(sliding="layer_types")
MIXTRAL = Family(
    sliding="all",
    moe=_moe,
    checkpoint_names=(
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.weight", ".w1.weight"),
        (".down_proj.weight", ".w2.weight"),
        (".up_proj.weight", ".w3.weight"),
    ),
)
