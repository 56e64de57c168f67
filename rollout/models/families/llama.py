"""Llama, and the models that share its `model_type`, such as SmolLM2."""

from typing import Any

from rollout.models.families.family import Biases, Family


def _biases(config: Any) -> Biases:
    attention = bool(config.attention_bias)
    return Biases(qkv=attention, output=attention, mlp=bool(config.mlp_bias))


LLAMA = Family(biases=_biases)
