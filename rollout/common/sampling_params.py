"""Sampling options, each declared once: its type, its check and its default."""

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


def _option(parse: Callable[..., Any], *, takes_vocab_size: bool = False, **settings: Any) -> Any:
    """`parse` takes the option's name, the user's value and, if it says so, the size of the vocabulary."""
    return field(metadata={"parse": parse, "takes_vocab_size": takes_vocab_size}, **settings)


def _number(low: float, high: float, *, default: float, above: bool = False) -> Any:
    return _option(partial(checks.number, low=low, high=high, above=above), default=default)


def _token_ids(name: str, value: Any, vocab_size: int, most: int = limits.MAX_CHOSEN_IDS) -> tuple[int, ...]:
    given = list(value) if isinstance(value, set | frozenset) else value
    ids = checks.listing(name, given, most=most)
    ids = [checks.integer(f"an id in {name}", token, 0, vocab_size - 1) for token in ids]
    return tuple(ids if given is value else sorted(ids))


def _logit_bias(name: str, value: Any, vocab_size: int) -> dict[int, float]:
    bias = checks.mapping(name, value)
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in bias]  # JSON's are strings
    return {
        token: shift if shift == float("-inf") else checks.number(f"{name}[{token}]", shift, -_LARGEST, _LARGEST)
        for token, shift in zip(_token_ids(name, keys, vocab_size), bias.values(), strict=True)
    }


def _top_k(name: str, value: Any, vocab_size: int) -> int:
    if checks.integer(name, value, -1) == 0:
        raise ValueError("top_k must be at least 1, or -1 for no limit, not 0")
    return int(value) if value < vocab_size else -1


def _top_logprobs_num(name: str, value: Any, vocab_size: int) -> int:
    return checks.integer(name, value, 0, vocab_size)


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
    left = limits.MAX_GRAMMAR_LENGTH
    pending = [value]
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


@dataclass(frozen=True)
class SamplingParams:
    """How one prompt's samples are drawn and reported. Every default is neutral."""

    temperature: float = _option(_temperature, default=1.0)
    top_k: int = _option(_top_k, takes_vocab_size=True, default=-1)
    top_p: float = _number(0, 1, above=True, default=1.0)
    min_p: float = _number(0, 1, default=0.0)
    frequency_penalty: float = _number(-2, 2, default=0.0)
    presence_penalty: float = _number(-2, 2, default=0.0)
    repetition_penalty: float = _number(0, 2, above=True, default=1.0)
    logit_bias: Mapping[int, float] = _option(_logit_bias, takes_vocab_size=True, default_factory=dict)
    min_new_tokens: int = _option(partial(checks.integer, low=0), default=0)

    stop: tuple[str, ...] = _option(partial(_stops, most=limits.MAX_STOP_STRINGS), default=())
    stop_regex: tuple[str, ...] = _option(partial(_stops, most=limits.MAX_STOP_PATTERNS), default=())
    stop_token_ids: tuple[int, ...] = _option(
        partial(_token_ids, most=limits.MAX_STOP_IDS), takes_vocab_size=True, default=()
    )
    ignore_eos: bool = _option(checks.flag, default=False)

    regex: str | None = _option(_grammar, default=None)
    json_schema: str | None = _option(_json_schema, default=None)
    ebnf: str | None = _option(_grammar, default=None)
    custom_logit_processor: Callable[..., Any] | None = _option(_callable, default=None)  # noqa: RUF009 (a field)
    custom_params: Mapping[str, Any] = _option(checks.mapping, default_factory=dict)

    logprob_mode: str = _option(partial(checks.choice, choices=LOGPROB_MODES), default="tempered")
    top_logprobs_num: int = _option(_top_logprobs_num, takes_vocab_size=True, default=0)
    token_ids_logprob: tuple[int, ...] = _option(_token_ids, takes_vocab_size=True, default=())
    return_entropy: bool = _option(checks.flag, default=False)
    return_candidates: bool = _option(checks.flag, default=False)
    return_routed_experts: bool = _option(checks.flag, default=False)

    skip_special_tokens: bool = _option(checks.flag, default=True)
    spaces_between_special_tokens: bool = _option(checks.flag, default=True)
    no_stop_trim: bool = _option(checks.flag, default=False)
    stream_interval: int = _option(partial(checks.integer, low=1), default=1)

    # Derived from the options. Not cached properties, which before Python 3.12 share a lock that a fork can copy.
    constraint: tuple[str, str] | None = field(init=False, compare=False)  # the grammar's kind and its source
    sorted_stops: list[str] = field(init=False, compare=False)
    longest_stop: int = field(init=False, compare=False)
    stop_patterns: list[patterns.Pattern[str]] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        given = [(kind, getattr(self, kind)) for kind in CONSTRAINTS if getattr(self, kind)]
        object.__setattr__(self, "constraint", given[0] if given else None)
        object.__setattr__(self, "sorted_stops", sorted(self.stop))
        object.__setattr__(self, "longest_stop", max(map(len, self.stop), default=0))
        object.__setattr__(self, "stop_patterns", _compiled(self.stop_regex) if self.stop_regex else [])

    @classmethod
    def parse(cls, options: Mapping[str, Any], vocab_size: int) -> SamplingParams:
        """None stands for an option's default."""
        if options.get("structural_tag") is not None:
            raise ValueError("structural_tag is not supported; constrain the text with regex, json_schema or ebnf")
        options = {name: value for name, value in options.items() if name != "structural_tag"}
        checks.known("sampling option", options, OPTION_NAMES)
        given = {name: value for name, value in options.items() if value is not None}
        params = cls(**{name: _parse_option(name, value, vocab_size) for name, value in given.items()})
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
_OPTIONS = {option.name: option.metadata for option in fields(SamplingParams) if option.init}
OPTION_NAMES = (*_OPTIONS, *_PER_SAMPLE)


def _parse_option(name: str, value: Any, vocab_size: int) -> Any:
    if name in _PER_SAMPLE:
        raise ValueError(f"{name} cannot be given here")
    declared = _OPTIONS[name]
    if declared["takes_vocab_size"]:
        return declared["parse"](name, value, vocab_size)
    return declared["parse"](name, value)
