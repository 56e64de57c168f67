"""Nemotron-H, in which a layer is just one block: Mamba-2, attention, an MLP or experts."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from rollout.models.families.deepseek import sigmoid_moe
from rollout.models.families.family import Biases, Family, MoESpec, Names, Norms
from rollout.models.mixers import Mamba2Spec


def _mamba(config: Any) -> Mamba2Spec:
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

    # Some releases of transformers take the least step from `time_step_min`, and the trainer's is the one that counts.
    with torch.device("meta"):
        least, most = NemotronHMamba2Mixer(config, 0).time_step_limit
    return Mamba2Spec(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_dim=config.ssm_state_size,
        conv_width=config.conv_kernel,
        conv_bias=bool(config.use_conv_bias),
        bias=bool(config.use_bias),
        dt_limits=(float(least), float(most)),
    )


def _moe(config: Any) -> MoESpec | None:
    layers = [kind == "moe" for kind in config.layer_types]
    return sigmoid_moe(config, layers, config.moe_shared_expert_intermediate_size) if any(layers) else None


def _supports(config: Any) -> bool:
    if "mamba" in config.layer_types:  # as only the releases with that fault still call these layers
        raise ValueError(
            f"nemotron_h needs a newer transformers than {transformers.__version__}, whose Mamba layers limit "
            "their time step in one way with their GPU kernels and in another without"
        )
    return config.mamba_hidden_act == "silu" and config.moe_latent_size is None


NEMOTRON_H = Family(
    supports=_supports,
    names=Names(
        embedding="embeddings",
        final_norm="norm_f",
        attention="mixer",
        recurrent="mixer",
        mlp="mixer",
        gate_up=("up_proj",),
        moe="mixer",
        shared_expert="mixer.shared_experts",
    ),
    norms=Norms("norm", "norm"),
    norm_eps="layer_norm_epsilon",
    rope_layers=lambda config: [0] * config.num_hidden_layers,
    activation=lambda config: config.mlp_hidden_act,
    biases=lambda config: Biases(mlp=bool(config.mlp_bias)),
    sliding="layer_types",
    layer_types=("full_attention", "linear_attention", "mlp", "moe"),
    recurrent=_mamba,
    mlp_sizes=lambda config: [config.intermediate_size * (kind == "mlp") for kind in config.layer_types],
    moe=_moe,
    unused=lambda config: ["mtp."],  # the head for multi-token prediction
    checkpoint_names=(("model.", "backbone."),),
)
