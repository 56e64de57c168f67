"""Small random models of the families that need more than `tiny_model`'s sizes."""

import re
from functools import cache

import pytest
import torch
from support import OLD_TRANSFORMERS, VOCAB, tiny_model
from transformers import AutoModelForSequenceClassification

WINDOW = 20
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}

_SIGMOID = {**_ROUTED, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
_LATENT = {
    **_SIGMOID,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
_GRANITE = {"logits_scaling": 2.0, "attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
# Like the small Gemma 4: the last two layers read the cache of the first two.
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": 2 * _WINDOWED["layer_types"],
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 5.0,
}
LARGE_GEMMA4 = {
    **_WINDOWED,
    "num_hidden_layers": 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}

# On our own decoder.
MIXTURES = {
    "qwen3_moe": {**_ROUTED, "num_experts": 6, "mlp_only_layers": [1], "num_hidden_layers": 3},
    "mixtral": {"num_experts_per_tok": 2, "num_local_experts": 4},
}

_LINEAR = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    # A random head's output can be near zero, and its norm then magnifies rounding. At 1e-6, transformers' own fp32 is
    # up to 2e-4 from its fp64.
    "rms_norm_eps": 1e-4,
}
_SHARED = {**_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 32}
HYBRIDS = {
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {**_LINEAR, **_SHARED},
    "qwen3_next": {**_LINEAR, **_SHARED, "mlp_only_layers": [2]},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 16,
        "conv_bias": True,
    },
    "granitemoehybrid": {
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "mamba_proj_bias": True,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
    },
    "nemotron_h": {
        **_SIGMOID,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M*-ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
}

# Each with the settings on which its attention or its head departs from Llama's, at sizes where that shows.
GENERIC = {
    "cohere2": {**_WINDOWED, "logit_scale": 0.5},
    "deepseek_v3": {**_LATENT, "first_k_dense_replace": 1, "q_lora_rank": None, "n_shared_experts": 2},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 24},
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 24},
    "glm": {"partial_rotary_factor": 0.5},
    "glm4": {"partial_rotary_factor": 0.5},
    "glm4_moe": {**_SIGMOID, "partial_rotary_factor": 0.5, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": 24, "n_group": 1},
    "gemma4_text": GEMMA4,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": {**_WINDOWED, "num_experts_per_tok": 2, "num_local_experts": 4},
    "granite": _GRANITE,
    "olmo2": {},
    "olmo3": _WINDOWED,
    "olmoe": {"num_experts_per_tok": 2, "num_experts": 4},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.2},
    "phi": {},
    "phi3": {"sliding_window": 36, "partial_rotary_factor": 0.75},
    "qwen2_moe": {**_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
}
# Those of them that our own decoder runs too.
ON_BOTH_PATHS = [
    "deepseek_v3",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "glm",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen2_moe",
    "smollm3",
]


def build(family, seed=0, **overrides):
    """With eager attention, because SDPA leaves out Gemma 2's soft cap."""
    if family == "nemotron_h" and OLD_TRANSFORMERS:
        pytest.skip("the engine refuses it under this transformers")
    model = tiny_model(
        family, seed, **{"pad_token_id": 0, **{**MIXTURES, **HYBRIDS, **GENERIC}.get(family, {}), **overrides}
    )
    model.config._attn_implementation = "eager"
    generator = torch.Generator().manual_seed(seed)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # which starts as zeros
            buffer.normal_(0, 0.2, generator=generator)
        elif name.endswith("layer_scalar"):  # and as ones
            buffer.uniform_(0.5, 1.5, generator=generator)
    return remembering(model)


def remembering(model):
    """As initialised, most heads of linear attention forget within a token or two, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith(".A_log") and parameter.ndim == 1:
            parameter.data = parameter.data / 4 + torch.linspace(-6, 0, len(parameter))
    return model


def projections(model):
    """The names of the matrices that can take a resident adapter. PEFT refuses the last one of a Mamba layer."""
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in names if not re.search(r"lm_head|router|expert_gate|(mixer|mamba)\.out_proj", name)]


@cache
def pair(family):
    """Two models that clearly differ. They are shared: a test that changes one builds its own."""
    return build(family, 0), build(family, 1)


def classifier(family, seed=0, num_labels=1, **overrides):
    body = build(family, seed, num_labels=num_labels, **overrides)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForSequenceClassification.from_config(body.config, attn_implementation="eager")
    model.base_model.load_state_dict(body.base_model.state_dict())
    return model.eval()
