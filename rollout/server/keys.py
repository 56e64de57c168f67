"""The bodies of the native routes, and what becomes of a key that a route does not take."""

from __future__ import annotations

import difflib
import json
import logging
from functools import lru_cache
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from rollout.common.sampling_params import OPTION_NAMES

logger = logging.getLogger("rollout")

_MAX_UNKNOWN_KEYS = 128
_TYPO_SIMILARITY = 0.8  # from which a key counts as a misspelling


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# SGLang's keys for routing, scheduling, logs and its own memory. None of them bears on a result.
_HARMLESS = _names("""
    background control_id conversation_id custom_labels external_trace_header http_worker_ipc is_async keep_pause
    kv_hints log_metrics mm_hashes mm_routing_labels modalities no_logs priority recapture_cuda_graph received_time
    rid routed_dp_rank data_parallel_rank routing_key session_id token_step torch_empty_cache
""")

# SGLang's keys that ask for another result, or for a check that is not made here. So does any `return_*`.
_REFUSED = _names("""
    added_tokens_config bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room decision_layout
    decode_tp_size disagg_prefill_dp_rank embed_override_token_id embed_overrides embedding_max_tokens
    embedding_truncate encoder_handoff encoder_urls expected_checksums image_max_dynamic_patch images_config
    input_embeds is_cross_encoder_request item_embed_overrides lora_id manifest max_dynamic_patch max_thinking_tokens
    min_dynamic_patch mm_content_hashes mm_processor_kwargs multi_item_delimiter_indices need_wait_for_mm_inputs
    num_items_assigned positional_embed_overrides query_embed_overrides require_reasoning sampling_logprobs_mode
    score_extraction_token session_params structural_tag token_ids_logprob_rows token_indices_to_pool
    use_audio_in_video video_config video_max_dynamic_patch watermark
""")
# So do these, which belong to other routes, or to the servers of OpenAI, vLLM and Hugging Face.
_FOREIGN = _names("""
    adapter_id best_of cache_salt chat_template chat_template_kwargs conv custom_logit_processor dimensions echo
    enable_thinking extra_body extra_key guided_choice guided_grammar guided_json guided_regex image image_data images
    image_url input_ids logprob_start_len logprobs lora_name lora_path lora_request max_completion_tokens max_length
    max_tokens messages min_tokens multi_modal_data num_beams parameters prompt prompt_logprobs prompt_token_ids
    reasoning_effort request_id response_format revision sampling stop_sequences subfolder text tool_choice tools
    top_logprobs truncate truncate_prompt_tokens weight_version audio_data video_data
""")
# For these, only the values here ask for what happens anyway. False may be the one that does not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "bidir_prefix_len": (-1,),
    "do_sample": (True,),
    "embedding_add_special_tokens": (True,),
    "encoding_format": ("float",),
    "normalize": (),
    "pp_rank": (0,),
    "selector": ("all", "target"),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
}


class Body(BaseModel):
    """Of one of SGLang's routes. Its clients rely on unknown keys being ignored, and each release brings more.

    So a key is refused if it is known to ask for something, or looks like a misspelling of a field.
    """

    model_config = ConfigDict(extra="allow", protected_namespaces=())
    harmless: ClassVar[tuple[str, ...]] = ()  # on this route

    @model_validator(mode="after")
    def _check_other_keys(self) -> Body:
        others = self.model_extra or {}
        if len(others) > _MAX_UNKNOWN_KEYS:
            raise ValueError(f"the body has {len(others)} unknown keys, over the server's limit of {_MAX_UNKNOWN_KEYS}")
        for key, value in others.items():
            self.check_other_key(key[:80], value)
        others.clear()  # they may be large
        return self

    @classmethod
    def check_other_key(cls, key: str, value: Any) -> None:
        if value is None or key in cls.harmless or key in _HARMLESS:
            return
        if key in _NEUTRAL or key in _REFUSED or key in _FOREIGN or key in OPTION_NAMES or key.startswith("return_"):
            is_neutral = value in _NEUTRAL[key] if key in _NEUTRAL else _is_empty(value)
            if not is_neutral:
                raise ValueError(cls._refusal(key))
        elif (meant := _closest_field(cls, key)) is not None:
            raise ValueError(f"unknown key {key!r}; did you mean {meant!r}?")
        else:
            _warn_once(cls.__name__, key)

    @classmethod
    def _refusal(cls, key: str) -> str:
        if key in OPTION_NAMES and "sampling_params" in cls.model_fields:
            return f"{key} belongs in sampling_params"
        return f"{key} is not supported" + ("" if key in _REFUSED else " by this route")


class OwnBody(Body):
    """Of a route that SGLang does not have, so no client needs a key to be ignored."""

    hint: ClassVar[str] = ""

    @classmethod
    def check_other_key(cls, key: str, value: Any) -> None:
        if not _is_empty(value) or _closest_field(cls, key) is not None:
            raise ValueError(f"unknown key {key!r}; {cls.hint or 'the keys are ' + ', '.join(cls.model_fields)}")


def join_salts(cache_salt: str | None, extra_key: str | None) -> str | None:
    """SGLang has two keys that divide the prefix cache. Requests share it only if they agree in both."""
    if cache_salt and extra_key:
        return json.dumps([cache_salt, extra_key])
    return cache_salt or extra_key or None


def _is_empty(value: Any) -> bool:
    """What clients send for something that they do not use."""
    return all(map(_is_empty, value)) if isinstance(value, list) else value is False or value in (None, "", {})


@lru_cache(maxsize=1024)
def _closest_field(body: type[Body], key: str) -> str | None:
    names = [*body.model_fields, *(OPTION_NAMES if "sampling_params" in body.model_fields else ())]
    return next(iter(difflib.get_close_matches(key.lower(), names, 1, _TYPO_SIMILARITY)), None)


@lru_cache(maxsize=1024)
def _warn_once(body: str, key: str) -> None:
    logger.warning("Ignoring the unknown key %r in %s requests", key, body)
