"""From a TRL trainer's configuration to the engine's sampling options. Each setting is followed or refused."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from integrations.drift import CONSTRAINTS, reshapes
from integrations.generation_config import as_list, inherited, to_sampling
from integrations.trl.endings import eos_ids

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_VLLM_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_VLLM_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "grammar": "ebnf"}
# These change no token: they are about transformers' caches and compiling, beams, or text, which TRL decodes itself.
_WITHOUT_EFFECT = (
    "pad_token_id",
    "bos_token_id",
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "transformers_version",
    "renormalize_logits",
    "early_stopping",
    "length_penalty",
    "detokenize",
    "include_stop_str_in_output",
    "logprobs",
)
# With the value that asks for nothing, and what to do instead.
_DECIDED_BY_THE_TRAINER = {
    "n": (1, "use num_generations"),
    "best_of": (1, "use num_generations"),
    "num_return_sequences": (1, "use num_generations"),
    "seed": (None, "use the trainer's seed"),
    "sampling_seed": (None, "use the trainer's seed"),
    "max_length": (None, "use max_completion_length"),
    "chat_template_kwargs": (None, "use the configuration's field of that name"),
    "tools": (None, "give them to the trainer"),
    "image_data": (None, "put the images in the dataset"),
    "video_data": (None, "TRL's loss sees no video"),
    "audio_data": (None, "TRL's loss sees no audio"),
    "lora_path": (None, "samples must come from the model that is trained"),
    "finish_groups": (None, "TRL needs every group complete"),
    "prompt_indices": (None, "TRL makes the batches"),
}


@dataclass(frozen=True)
class Sampling:
    options: dict[str, Any]
    # If set, the draws' logprobs are not the loss's, and the completions are scored again at this temperature.
    rescore_at: float | None = None


def read_sampling(trainer: Any, *, corrects: bool, reads: bool = False) -> Sampling:
    """`corrects` says whether TRL will weight its loss by the ratio of its logprobs to ours. If it only `reads` them,
    it takes them for those of its own pass."""
    options = _options(trainer)
    temperature, greedy = trainer.temperature, options["temperature"] == 0
    if not greedy and options["temperature"] != temperature:
        raise ValueError(
            f"generation_kwargs samples at temperature {options['temperature']!r}, but TRL's loss would take the "
            f"samples for draws at {temperature!r}: set the configuration's temperature instead"
        )
    reshaped = greedy or reshapes(options)
    banned = bool(options.get("logit_bias") or options.get("min_new_tokens"))
    media = _media_tokens(trainer)
    if media:  # one that is drawn has no features, and fails the trainer's pass or the next turn
        options["logit_bias"] = {**options.get("logit_bias", {}), **dict.fromkeys(media, -math.inf)}
    if not (corrects or reads) and getattr(trainer, "off_policy_mask_threshold", None) is None:  # TRL reads no logprobs
        return Sampling({**options, "return_candidates": False})
    if options.get("logprob_mode", "sampled") != "sampled":
        raise ValueError("TRL compares the engine's logprobs with its own, so leave logprob_mode unset")

    # TRL's logprobs know the temperature, and can be normalised over given candidates. Ours must be the same ones, or
    # the ratio of a long completion runs to 0, and its gradient with it.
    cut = options["top_k"] > 0 or options.get("top_p", 1) < 1 or options.get("min_p", 0) > 0
    constrained = any(map(options.get, CONSTRAINTS))
    if corrects and (cut or constrained) and not reshaped:
        return Sampling({**options, "logprob_mode": "sampled", "return_candidates": True})
    options |= {"logprob_mode": "tempered", "return_candidates": False}
    if temperature == 1 and (reshaped or constrained or banned or media):
        return Sampling({**options, "logprob_mode": "raw"})
    # The tokens of media alone have too little probability to be worth a second pass.
    return Sampling(options, temperature if reshaped or constrained or banned else None)


def _options(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    given = _generation_kwargs(getattr(args, "generation_kwargs", None) or {})
    settings = {name: getattr(args, name, None) for name in _FIELDS}
    regex = getattr(args, "vllm_structured_outputs_regex", None)
    settings |= {"max_new_tokens": args.max_completion_length, "regex": regex}
    settings = _without_none(settings) | _edits(trainer) | given
    if "regex" in given and regex not in (None, given["regex"]):
        raise ValueError("vllm_structured_outputs_regex and generation_kwargs give two patterns; keep one")
    model = trainer.accelerator.unwrap_model(trainer.model)
    settings |= inherited(model.generation_config, settings)

    do_sample = settings.pop("do_sample", True)
    if not isinstance(do_sample, bool):
        raise ValueError(f"do_sample must be True or False, not {do_sample!r}")
    if not do_sample:
        settings["temperature"] = 0
    if settings.get("ignore_eos") and (given.get("stop_token_ids") or given.get("eos_token_id") is not None):
        raise ValueError("ignore_eos would go on past the stop_token_ids or eos_token_id of generation_kwargs too")
    # Whatever else is given, TRL's own generation cuts a completion at the trainer's EOS ids.
    ends = [*eos_ids(trainer), *as_list(settings.pop("eos_token_id", None))]
    settings["stop_token_ids"] = list(dict.fromkeys([*ends, *as_list(settings.get("stop_token_ids"))]))
    settings["top_k"] = settings.get("top_k") or -1
    for name in (*_FIELDS, "max_new_tokens", "min_new_tokens"):
        if not isinstance(settings.get(name, 0), int | float):
            raise ValueError(f"{name} must be a number, not {settings[name]!r:.80}")
    if settings.get("max_new_tokens", 1) < 1:
        raise ValueError(f"a completion needs at least 1 token, and its limit is {settings['max_new_tokens']}")
    return to_sampling({name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}, ends)


def _edits(trainer: Any) -> dict[str, Any]:
    """What has been changed in `trainer.generation_config` since TRL made it. Its own generation reads that."""
    made_from = getattr(trainer, "generation_kwargs", {})
    now = vars(trainer.generation_config) if hasattr(trainer, "generation_config") else {}
    public = {name: value for name, value in now.items() if not name.startswith("_")}
    return _without_none({name: value for name, value in public.items() if value is not made_from.get(name)})


def _generation_kwargs(given: Mapping[str, Any]) -> dict[str, Any]:
    """With vLLM's names as ours. A None leaves the configuration's value."""
    settings = _without_none(given)
    for name, (neutral, advice) in _DECIDED_BY_THE_TRAINER.items():
        if settings.pop(name, neutral) != neutral:
            raise ValueError(f"generation_kwargs cannot set {name}: {advice}")
    renamed = [(ours, settings.pop(theirs)) for theirs, ours in _VLLM_NAMES.items() if theirs in settings]
    for name in ("structured_outputs", "guided_decoding"):
        if name in settings:
            renamed += _constraints(name, settings.pop(name))
    for name, value in renamed:
        if settings.setdefault(name, value) != value:
            raise ValueError(f"generation_kwargs gives {name} two values, one of them under vLLM's name; keep one")
    return settings


def _constraints(name: str, given: Any) -> list[tuple[str, Any]]:
    """From vLLM's `StructuredOutputsParams`, or a dict of its fields."""
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", None)
    if fields is None:
        raise ValueError(f"{name} must be a dict such as {{'regex': ...}}, not {given!r:.80}")
    constraints: list[tuple[str, Any]] = []
    for kind, value in fields.items():
        if value is None or value is False or kind.startswith("_") or kind == "disable_any_whitespace":
            continue  # the engine's JSON never has free whitespace
        if kind == "json_object":
            constraints.append(("json_schema", {"type": "object"}))
        elif kind == "choice":
            words = " | ".join(json.dumps(str(word), ensure_ascii=False) for word in as_list(value))
            constraints.append(("ebnf", f"root ::= {words}"))
        elif kind in _VLLM_CONSTRAINTS:
            constraints.append((_VLLM_CONSTRAINTS[kind], value))
        else:
            raise ValueError(f"the engine cannot follow {kind} in {name}")
    return constraints


def _media_tokens(trainer: Any) -> list[int]:
    if not hasattr(trainer.processing_class, "image_processor"):
        return []
    config = trainer.accelerator.unwrap_model(trainer.model).config
    tokens = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in tokens if token is not None and token < config.get_text_config().vocab_size]


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
