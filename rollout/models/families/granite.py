"""Granite, which is Llama with four multipliers."""

from typing import Any

from rollout.models.families.family import Family, Scales
from rollout.models.families.llama import llama_biases


def _scales(config: Any) -> Scales:
    return Scales(
        embedding=config.embedding_multiplier,
        scores=config.attention_multiplier,
        branch=config.residual_multiplier,
        logits=1 / config.logits_scaling,
    )


GRANITE = Family(biases=llama_biases, scales=_scales)
