"""GLM-4's dense models, and GLM-4.5."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rollout.models.families.deepseek import SHARED_EXPERTS, deepseek_moe, prediction_layers
from rollout.models.families.family import Biases, Family, Names, Norms


def _biases(config: Any) -> Biases:
    return Biases(qkv=bool(config.attention_bias))


GLM = Family(
    names=Names(gate_up=("gate_up_proj",)), partial_rope=True, interleaved_rope=lambda config: True, biases=_biases
)
GLM4 = replace(GLM, norms=Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"))
GLM4_MOE = Family(
    names=SHARED_EXPERTS,
    partial_rope=True,
    biases=_biases,
    attention=lambda config, index, plain: replace(plain, qk_norm="head" if config.use_qk_norm else None),
    moe=deepseek_moe,
    unused=prediction_layers,
)
