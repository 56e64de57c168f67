"""SmolVLM and Idefics3."""

from rollout.models.families.family import VisionFamily

SMOLVLM = VisionFamily("model.text_model")
