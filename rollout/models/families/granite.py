"""Granite, which is Llama with four multipliers, and Granite 4, which adds Mamba-2 layers and experts."""

from typing import Any

from rollout.models.families.family import Family, MoESpec, Names, Scales, attention_biases
from rollout.models.families.llama import llama_biases
from rollout.models.mixers import Mamba2Spec


def _scales(config: Any) -> Scales:
    return Scales(
        embedding=config.embedding_multiplier,
        scores=config.attention_multiplier,
        branch=config.residual_multiplier,
        logits=1 / config.logits_scaling,
    )


def _mamba(config: Any) -> Mamba2Spec:
    least, most = config.time_step_limit or (0, "inf")
    return Mamba2Spec(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        conv_width=config.mamba_d_conv,
        conv_bias=bool(config.mamba_conv_bias),
        bias=bool(config.mamba_proj_bias),
        dt_limits=(float(least), float(most)),
    )


def _moe(config: Any) -> MoESpec | None:
    if not config.num_local_experts:
        return None
    return MoESpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        layers=(True,) * config.num_hidden_layers,
        shared_size=config.shared_intermediate_size,
    )


GRANITE = Family(biases=llama_biases, scales=_scales)
GRANITE_HYBRID = Family(
    # Releases of transformers disagree on how several groups are normed.
    supports=lambda config: config.mamba_n_groups == 1 and config.hidden_act == "silu",
    names=Names(
        recurrent="mamba",
        mlp="shared_mlp",
        gate_up=("input_linear",),
        down="output_linear",
        moe="block_sparse_moe",
        router="router",
        shared_expert="shared_mlp",
    ),
    rope_layers=lambda config: [config.position_embedding_type == "rope"] * config.num_hidden_layers,
    scales=_scales,
    biases=attention_biases,
    sliding="layer_types",
    layer_types=("full_attention", "linear_attention", "attention", "mamba"),
    recurrent=_mamba,
    mlp_sizes=lambda config: (
        [0 if config.num_local_experts else config.shared_intermediate_size] * config.num_hidden_layers
    ),
    moe=_moe,
    checkpoint_names=(
        (".experts.gate_up_proj", ".input_linear.weight"),
        (".experts.down_proj", ".output_linear.weight"),
        (".router.weight", ".router.layer.weight"),
    ),
)
