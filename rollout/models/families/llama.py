"""Llama, the models that share its `model_type`, such as SmolLM2, and SmolLM3."""

from typing import Any

from rollout.models.families.family import Biases, Family


def llama_biases(config: Any) -> Biases:
    attention = bool(config.attention_bias)
    return Biases(qkv=attention, output=attention, mlp=bool(config.mlp_bias))


LLAMA = Family(biases=llama_biases)
SMOLLM3 = Family(biases=llama_biases, sliding="layer_types", rope_layers=lambda config: config.no_rope_layers)
