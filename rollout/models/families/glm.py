"""GLM-4's dense models."""

from dataclasses import replace

from rollout.models.families.family import Biases, Family, Norms

GLM = Family(
    partial_rope=True,
    interleaved_rope=True,
    fused=("gate_up_proj",),
    biases=lambda config: Biases(qkv=bool(config.attention_bias)),
)
GLM4 = replace(GLM, norms=Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"))
