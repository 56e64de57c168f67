"""LFM2, in which most layers are short convolutions."""

from __future__ import annotations

from typing import Any

from rollout.models.families.family import Family, Names, Norms
from rollout.models.mixers import ShortConvSpec


def _mlp_sizes(config: Any) -> list[int]:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = (
                -(-int(config.block_ffn_dim_multiplier * size) // config.block_multiple_of) * config.block_multiple_of
            )
    return [size] * int(config.num_hidden_layers)


LFM2 = Family(
    names=Names(
        final_norm="embedding_norm",
        output="out_proj",
        qk_norms=("q_layernorm", "k_layernorm"),
        recurrent="conv",
        mlp="feed_forward",
        gate_up=("w1", "w3"),
        down="w2",
    ),
    norms=Norms("operator_norm", "ffn_norm"),
    norm_eps="norm_eps",
    qk_norm="head",
    activation=lambda config: "silu",
    sliding="layer_types",
    layer_types=("full_attention", "conv"),
    recurrent=lambda config: ShortConvSpec(config.hidden_size, config.conv_L_cache, bool(config.conv_bias)),
    mlp_sizes=_mlp_sizes,
)
