"""From LLaMA-Factory's generation defaults and per-call arguments to the engine's sampling options."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from integrations.generation_config import to_sampling

_PER_CALL = (
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "num_return_sequences",
    "repetition_penalty",
    "length_penalty",
    "num_beams",
    "skip_special_tokens",
    "max_length",
    "max_new_tokens",
    "stop",
)
_SAME_NAME = ("top_p", "repetition_penalty", "skip_special_tokens", "stop")


def check_search(settings: Mapping[str, Any]) -> None:
    if settings["num_beams"] != 1:
        raise ValueError(f"num_beams={settings['num_beams']!r} is not supported: rollout has no beam search")
    if settings["length_penalty"] != 1:
        warnings.warn("length_penalty has no effect: it ranks beams, and rollout has no beam search", stacklevel=2)


def sampling_params(
    inherited: Mapping[str, Any],
    defaults: Mapping[str, Any],
    arguments: Mapping[str, Any],
    prompt_length: int,
    stop_ids: list[int],
) -> dict[str, Any]:
    """`inherited` is what transformers would take from the checkpoint, since LLaMA-Factory leaves it unset."""
    given = known(arguments, _PER_CALL)
    # The API passes OpenAI's presence_penalty under this name, and clients send 0 for none.
    if given.get("repetition_penalty") == 0:
        del given["repetition_penalty"]
    settings = {"num_return_sequences": 1, **defaults, **given}
    check_search(settings)
    if not isinstance(settings["do_sample"], bool):
        raise ValueError(f"do_sample must be True or False, not {settings['do_sample']!r}")

    n = count("num_return_sequences", settings["num_return_sequences"])
    temperature = settings["temperature"]
    if n > 1:  # LLaMA-Factory never returns copies of the greedy reply
        temperature = temperature or 1.0
    elif not settings["do_sample"]:
        temperature = 0
    limits = given if given.keys() & {"max_new_tokens", "max_length"} else defaults
    budget = _budget(limits, prompt_length)
    options = {**inherited, **{name: settings.get(name) for name in _SAME_NAME}}
    options |= {"n": n, "temperature": temperature, "top_k": settings["top_k"] or -1, "max_new_tokens": budget}
    options["min_new_tokens"] = min(inherited.get("min_new_tokens", 0), budget)
    return to_sampling(options, stop_ids)


def known(arguments: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Without those that are None, which means the default."""
    given = {name: value for name, value in arguments.items() if value is not None}
    unknown = given.keys() - names
    if unknown:
        raise ValueError(f"{', '.join(sorted(unknown))} is not supported; the arguments are {', '.join(names)}")
    return given


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")
    return value


def _budget(limits: Mapping[str, Any], prompt_length: int) -> int:
    if "max_new_tokens" in limits:
        return count("max_new_tokens", limits["max_new_tokens"])
    total = count("max_length", limits["max_length"])
    if total <= prompt_length:
        raise ValueError(f"max_length={total} leaves no room after the prompt's {prompt_length} tokens")
    return total - prompt_length
