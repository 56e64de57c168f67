"""The families that our own decoder runs, by `model_type`. docs/adding-a-model.md says how to add one."""

from rollout.models.families import llama, mistral, qwen, qwen3_5, qwen_vl, smolvlm

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MINISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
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
