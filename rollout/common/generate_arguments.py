"""The keyword arguments of `generate`. The client checks them too, so nothing here may import torch."""

# Shared by all prompts, or a list with one for each.
PER_PROMPT = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "custom_logit_processor",
    "lora_path",
    "return_routed_experts",
    "routed_experts_start_len",
    "cache_salt",
)
_SUPPORTED = (
    *PER_PROMPT,
    "token_ids_logprob",
    "image_data",
    "video_data",
    "audio_data",
    "rid",
    "return_text_in_logprobs",
    "return_weight_versions",
    "return_ranks",
    "incremental",
    "coalesce",
)
UNSUPPORTED = ("return_hidden_states",)
ARGUMENTS = (*_SUPPORTED, *UNSUPPORTED)
