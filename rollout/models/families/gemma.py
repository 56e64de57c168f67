"""Gemma 2, and the text models of Gemma 3."""

from dataclasses import replace
from typing import Any

from rollout.models.families.family import Family, Norms, Scales, attention_biases


def _scales(config: Any) -> Scales:
    return Scales(
        embedding=config.hidden_size**0.5,
        scores=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma2_scales(config: Any) -> Scales:
    """Gemma 3 has this setting too, and takes no notice of it."""
    return _scales(config)._replace(score_cap=config.attn_logit_softcapping or 0.0)


GEMMA2 = Family(
    norms=Norms(
        "input_layernorm", "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm"
    ),
    zero_centered_norms=True,
    activation="hidden_activation",
    scales=_gemma2_scales,
    biases=attention_biases,
    sliding="layer_types",
)
GEMMA3 = replace(GEMMA2, qk_norm="head", scales=_scales)
