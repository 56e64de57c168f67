"""The families that our own decoder runs, by `model_type`. docs/adding-a-model.md says how to add one."""

from rollout.models.families import gemma, glm, granite, llama, mistral, olmo, phi, qwen, qwen3_5, qwen_vl, smolvlm

FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "glm": glm.GLM,
    "glm4": glm.GLM4,
    "granite": granite.GRANITE,
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MINISTRAL,
    "mixtral": mistral.MIXTRAL,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "phi3": phi.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "smollm3": llama.SMOLLM3,
}
VISION_FAMILIES = {
    "idefics3": smolvlm.SMOLVLM,
    "smolvlm": smolvlm.SMOLVLM,
    "qwen2_vl": qwen_vl.QWEN2_VL,
    "qwen2_5_vl": qwen_vl.QWEN2_VL,
    "qwen3_vl": qwen_vl.QWEN3_VL,
    "qwen3_5": qwen3_5.QWEN3_5_VL,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE_VL,
}
