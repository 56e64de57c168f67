"""Sampling options, validated."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from typing import Any

import regex as patterns

from rollout.common import checks, limits
from rollout.common.patterns import compile_patterns
from rollout.common.sandbox import check_cost

LOGPROB_MODES = ("tempered", "raw", "sampled")
CONSTRAINTS = ("regex", "json_schema", "ebnf")
_GREEDY_BELOW = 1e-6
_LARGEST = 1e30  # leaves room in fp32 for what is added to or divided by it


@dataclass(frozen=True)
class SamplingParams:
    """How one prompt's samples are drawn and reported. Every default is neutral."""

    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_new_tokens: int = 0

    stop: tuple[str, ...] = ()
    stop_regex: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False

    regex: str | None = None
    json_schema: str | None = None
    ebnf: str | None = None
    custom_logit_processor: Callable[..., Any] | None = None
    custom_params: Mapping[str, Any] = field(default_factory=dict)

    logprob_mode: str = "tempered"
    top_logprobs_num: int = 0
    token_ids_logprob: tuple[int, ...] = ()
    return_entropy: bool = False
    return_candidates: bool = False
    return_routed_experts: bool = False

    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    stream_interval: int = 1

    # Derived from the options. Not cached properties, which before Python 3.12 share a lock that a fork can copy.
    constraint: tuple[str, str] | None = field(init=False, compare=False)  # the grammar's kind and its source
    sorted_stops: list[str] = field(init=False, compare=False)
    stop_patterns: list[patterns.Pattern[str]] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = [(kind, getattr(self, kind)) for kind in CONSTRAINTS if getattr(self, kind)]
        object.__setattr__(self, "constraint", given[0] if given else None)
        object.__setattr__(self, "sorted_stops", sorted(self.stop))
        object.__setattr__(self, "stop_patterns", _compiled(self.stop_regex) if self.stop_regex else [])

    @classmethod
    def parse(cls, options: Mapping[str, Any], vocab_size: int) -> SamplingParams:
        """None stands for an option's default."""
        if options.get("structural_tag") is not None:
            raise ValueError("structural_tag is not supported; constrain the text with regex, json_schema or ebnf")
        options = {name: value for name, value in options.items() if name != "structural_tag"}
        checks.known("sampling option", options, OPTION_NAMES)
        parsers = _parsers(vocab_size)
        given = {name: value for name, value in options.items() if value is not None}
        params = cls(**{name: parsers.get(name, _misplaced)(name, value) for name, value in given.items()})
        constraints = [name for name in CONSTRAINTS if name in given]
        if len(constraints) > 1:
            raise ValueError(f"{' and '.join(constraints)} cannot be combined; give one constraint")
        if params.custom_params and params.custom_logit_processor is None:
            raise ValueError("custom_params was given without a custom_logit_processor to read it")
        return params

    @property
    def penalized(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


# Taken out by the callers, and listed here so that a misspelling of one gets a hint.
_PER_SAMPLE = ("n", "max_new_tokens", "seed", "sampling_seed", "finish_groups", "prompt_indices")
OPTION_NAMES = (*(option.name for option in fields(SamplingParams) if option.init), *_PER_SAMPLE)


def _misplaced(name: str, _: Any) -> None:
    raise ValueError(f"{name} cannot be given here")


def _parsers(vocab_size: int) -> dict[str, Callable[[str, Any], Any]]:
    def token_ids(name: str, value: Any, most: int = limits.MAX_CHOSEN_IDS) -> tuple[int, ...]:
        given = list(value) if isinstance(value, set | frozenset) else value
        ids = checks.listing(name, given, most=most)
        ids = [checks.integer(f"an id in {name}", token, 0, vocab_size - 1) for token in ids]
        return tuple(ids if given is value else sorted(ids))

    def logit_bias(name: str, value: Any) -> dict[int, float]:
        bias = checks.mapping(name, value)
        # JSON keys are strings.
        ids = token_ids(name, [int(key) if isinstance(key, str) and key.isdecimal() else key for key in bias])
        return {
            token: shift if shift == float("-inf") else checks.number(f"{name}[{token}]", shift, -_LARGEST, _LARGEST)
            for token, shift in zip(ids, bias.values(), strict=True)
        }

    def top_k(name: str, value: Any) -> int:
        if checks.integer(name, value, -1) == 0:
            raise ValueError("top_k must be at least 1, or -1 for no limit, not 0")
        return int(value) if value < vocab_size else -1

    return {
        "temperature": _temperature,
        "top_k": top_k,
        "top_p": partial(checks.number, low=0, high=1, above=True),
        "min_p": partial(checks.number, low=0, high=1),
        "frequency_penalty": partial(checks.number, low=-2, high=2),
        "presence_penalty": partial(checks.number, low=-2, high=2),
        "repetition_penalty": partial(checks.number, low=0, high=2, above=True),
        "logit_bias": logit_bias,
        "min_new_tokens": partial(checks.integer, low=0),
        "stop": partial(_stops, most=limits.MAX_STOP_STRINGS),
        "stop_regex": partial(_stops, most=limits.MAX_STOP_PATTERNS),
        "stop_token_ids": partial(token_ids, most=limits.MAX_STOP_IDS),
        "ignore_eos": checks.flag,
        "regex": _grammar,
        "json_schema": _json_schema,
        "ebnf": _grammar,
        "custom_logit_processor": _callable,
        "custom_params": checks.mapping,
        "logprob_mode": partial(checks.choice, choices=LOGPROB_MODES),
        "top_logprobs_num": partial(checks.integer, low=0, high=vocab_size),
        "token_ids_logprob": token_ids,
        "return_entropy": checks.flag,
        "return_candidates": checks.flag,
        "return_routed_experts": checks.flag,
        "skip_special_tokens": checks.flag,
        "spaces_between_special_tokens": checks.flag,
        "no_stop_trim": checks.flag,
        "stream_interval": partial(checks.integer, low=1),
    }


def _temperature(name: str, value: Any) -> float:
    temperature = checks.number(name, value, 0, _LARGEST)
    return 0.0 if temperature < _GREEDY_BELOW else temperature


def _stops(name: str, value: Any, most: int) -> tuple[str, ...]:
    values = [value] if isinstance(value, str) else checks.listing(name, value, most=most)
    return tuple(checks.string(name, text, limits.MAX_STOP_LENGTH) for text in values)


@lru_cache(maxsize=16)
def _compiled(sources: tuple[str, ...]) -> list[patterns.Pattern[str]]:
    check_cost("stop_regex", compile_patterns, sources)
    return compile_patterns(sources)


def _grammar(name: str, value: Any) -> str:
    return checks.string(name, value, limits.MAX_GRAMMAR_LENGTH)


def _json_schema(name: str, value: Any) -> str:
    if not isinstance(value, Mapping):
        return _grammar(name, value)
    left, pending = limits.MAX_GRAMMAR_LENGTH, [value]
    while pending:  # before it is written, because a few dicts that share their parts can spell gigabytes
        part: Any = pending.pop()
        left -= len(part) + 2 if isinstance(part, str | dict | list | tuple) else 1
        if left < 0:
            raise ValueError(f"{name} has more than the limit of {limits.MAX_GRAMMAR_LENGTH} characters")
        if isinstance(part, dict | list | tuple):
            pending += [*part, *part.values()] if isinstance(part, dict) else part
    try:
        text = json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    return _grammar(name, text)


def _callable(name: str, value: Any) -> Any:
    if not callable(value) or isinstance(value, type):
        raise ValueError(f"{name} must be a function or a callable object, not {value!r}")
    return value
