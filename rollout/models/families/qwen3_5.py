"""Qwen3.5 and Qwen3-Next, in which most layers are Gated DeltaNets, and the others have gated attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from rollout.kernels.gated_delta.reference import GatedDeltaShape
from rollout.models.families.family import Family, MoESpec, VisionFamily, attention_biases
from rollout.models.families.qwen import qwen_moe
from rollout.models.families.qwen_vl import OLDER_NAMES, interleaved_axes
from rollout.models.mixers import GatedDeltaSpec


def _gated_delta(config: Any, interleaved: bool = False) -> GatedDeltaSpec:
    shape = GatedDeltaShape(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        interleaved=interleaved,
    )
    return GatedDeltaSpec(shape)


def _moe(config: Any) -> MoESpec:
    return MoESpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=True,
        layers=(True,) * config.num_hidden_layers,
        shared_size=config.shared_expert_intermediate_size,
        shared_gate=True,
    )


_HYBRID = Family(
    supports=lambda config: config.hidden_act in ("silu", "swish"),  # which its convolution has too
    qk_norm="head",
    zero_centered_norms=True,
    partial_rope=True,
    attention=lambda config, index, plain: replace(plain, output_gate=True),
    biases=attention_biases,
    sliding="layer_types",
    layer_types=("full_attention", "linear_attention"),
    recurrent=_gated_delta,
    unused=lambda config: ["mtp."],  # the head for multi-token prediction
)
# transformers saves the text model of a vision checkpoint under the names that it had there.
QWEN3_5 = replace(_HYBRID, checkpoint_names=(("model.", "model.language_model."),))
QWEN3_5_MOE = replace(QWEN3_5, moe=_moe)
QWEN3_NEXT = replace(
    _HYBRID,
    recurrent=partial(_gated_delta, interleaved=True),
    moe=lambda config: qwen_moe(config, config.shared_expert_intermediate_size),
)
QWEN3_5_VL = VisionFamily("model.language_model", _HYBRID, partial(interleaved_axes, [11, 11, 10]), OLDER_NAMES)
QWEN3_5_MOE_VL = replace(QWEN3_5_VL, text=replace(_HYBRID, moe=_moe))
