"""Gemma 2 and 3."""

from dataclasses import replace
from typing import Any

from rollout.models.families.family import Family, Norms, Scales, VisionFamily, attention_biases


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
    activation=lambda config: config.hidden_activation,
    scales=_gemma2_scales,
    biases=attention_biases,
    sliding="layer_types",
)
GEMMA3 = replace(GEMMA2, supports=lambda config: not config.use_bidirectional_attention, qk_norm="head", scales=_scales)
GEMMA3_VL = VisionFamily(
    "model.language_model",
    replace(
        GEMMA3,
        scales=lambda config: _scales(config)._replace(logit_cap=0.0),  # which its head does not apply
        attention=lambda config, index, plain: replace(plain, bidirectional_images=True),
    ),
    checkpoint_names=(
        ("model.language_model.", "language_model.model."),
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("model.vision_tower.", "vision_tower."),
        ("model.multi_modal_projector.", "multi_modal_projector."),
    ),
)
