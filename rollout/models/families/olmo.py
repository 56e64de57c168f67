"""OLMo 2 and 3, which norm a branch's output and not its input."""

from dataclasses import replace

from rollout.models.families.family import Family, Norms, attention_biases

OLMO2 = Family(
    norms=Norms(None, None, "post_attention_layernorm", "post_feedforward_layernorm"),
    qk_norm="whole",
    biases=attention_biases,
)
OLMO3 = replace(OLMO2, sliding="layer_types")
