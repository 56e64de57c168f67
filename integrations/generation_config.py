"""From the settings of transformers' `GenerationConfig` to the engine's sampling options."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
import transformers

# Each changes what is drawn, and has no counterpart in the engine. With the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "guidance_scale": 1,
    "min_length": 0,
    "max_time": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "constraints": None,
    "dola_layers": None,
    "token_healing": False,
    "watermarking_config": None,
}
_INHERITED = (
    "min_p",
    "min_new_tokens",
    "stop_strings",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "no_repeat_ngram_size",
)


def inherited(generation_config: Any, overridden: Container[str]) -> dict[str, Any]:
    """What `generate` would take from a model's configuration, beside a caller's temperature, top-k and length."""
    declared = {name: getattr(generation_config, name, None) for name in (*_INHERITED, *_UNSUPPORTED)}
    settings = {name: value for name, value in declared.items() if value is not None and name not in overridden}
    for name, value in settings.items():
        if name in _UNSUPPORTED and not _is_off(name, value):
            raise ValueError(
                f"the model's generation_config sets {name}={value!r:.80}, which the engine cannot follow: remove it"
            )
    return settings


def to_sampling(settings: Mapping[str, Any], eos_ids: list[int]) -> dict[str, Any]:
    """Other names pass through, for the engine to follow or refuse."""
    options = {name: value for name, value in settings.items() if not _is_off(name, value)}
    if "num_beams" in options:
        raise ValueError(f"num_beams={options['num_beams']!r} asks for beam search, which the engine does not do")
    stops = [*as_list(options.pop("stop_strings", None)), *as_list(options.pop("stop", None))]
    if stops:
        options["stop"] = stops

    bad_words = [as_list(word) for word in as_list(options.pop("bad_words_ids", None))]
    banned = as_list(options.pop("suppress_tokens", None))
    banned += [word[0] for word in bad_words if len(word) == 1 and word[0] not in eos_ids]  # transformers spares EOS
    if banned:
        bias = options.get("logit_bias", {})
        if not isinstance(bias, Mapping):
            raise ValueError(f"logit_bias must be a dict of token ids and shifts, not {bias!r:.80}")
        options["logit_bias"] = {**bias, **dict.fromkeys(banned, -math.inf)}

    processors = []
    sequence_bias = options.pop("sequence_bias", None)
    if sequence_bias:
        if options.get("repetition_penalty", 1) != 1:
            raise ValueError("sequence_bias cannot be combined with repetition_penalty, which the engine applies first")
        processors.append(transformers.SequenceBiasLogitsProcessor(sequence_bias))
    ngram_size = options.pop("no_repeat_ngram_size", None)
    if ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(ngram_size))
    phrases = [word for word in bad_words if len(word) != 1]
    if phrases:
        processors.append(transformers.NoBadWordsLogitsProcessor(phrases))
    banned_first = as_list(options.pop("begin_suppress_tokens", None))
    if processors or banned_first:
        if "custom_logit_processor" in options:
            raise ValueError("custom_logit_processor cannot be combined with transformers' own logits processors")
        options["custom_logit_processor"] = _PerSample(processors, banned_first)
    return options


def as_list(value: Any) -> list[Any]:
    """One id or string, several, or None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return []
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def _is_off(name: str, value: Any) -> bool:
    return value is None or (name in _UNSUPPORTED and value in (_UNSUPPORTED[name], []))


class _PerSample:
    """transformers' logits processors take rows of one length, and the engine's samples each have their own."""

    def __init__(self, processors: list[Any], banned_first: list[int]) -> None:
        self._processors, self._banned_first = processors, banned_first

    def __call__(self, logits: torch.Tensor, samples: list[dict[str, Any]]) -> torch.Tensor:
        for row, sample in enumerate(samples):
            ids = torch.tensor([[*sample["prompt_ids"], *sample["output_ids"]]], device=logits.device)
            for processor in self._processors:
                logits[row : row + 1] = processor(ids, logits[row : row + 1])
            if not sample["output_ids"]:
                logits[row, self._banned_first] = -math.inf
        return logits
