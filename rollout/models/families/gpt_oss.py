"""gpt-oss, with its attention sinks and its clamped experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rollout.kernels.moe.reference import Clamp
from rollout.models.families.family import Family, MoESpec, Names, attention_biases


def _moe(config: Any) -> MoESpec:
    # Releases of transformers without the first setting take no notice of the second.
    clamp = Clamp(config.swiglu_alpha, config.swiglu_limit) if hasattr(config, "swiglu_alpha") else Clamp(1.702, 7.0)
    return MoESpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        layers=(True,) * config.num_hidden_layers,
        clamp=clamp,
    )


GPT_OSS = Family(
    names=Names(router="router"),
    activation=lambda config: "silu",
    biases=attention_biases,
    sliding="layer_types",
    attention=lambda config, index, plain: replace(plain, sinks=True),
    moe=_moe,
)
