"""Which modules an adapter's settings choose, and the rank and alpha that they give each, by PEFT's rules."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import regex

from rollout.common import checks
from rollout.common.sandbox import check_cost

TARGET_KEYS = ("target_modules", "exclude_modules", "layers_to_transform", "target_parameters")

_MAX_PATTERNS, _MAX_PATTERN_LENGTH = 4096, 1 << 16
_MATCH_SECONDS = 2.0  # of one pattern, over all modules

Matcher = Callable[[str], bool]


class Targets:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        targets = settings["target_modules"]
        layers = settings.get("layers_to_transform")
        every = isinstance(targets, str) and targets.lower() == "all-linear"
        self._targeted = _matcher("target_modules", ".*" if every else targets)
        self._excluded = _matcher("exclude_modules", settings.get("exclude_modules") or [])
        self._whole_names = set() if isinstance(targets, str) else set(map(str, targets))
        self._parameters = parameter_matcher(settings)
        self._layers: list[int] = []
        if layers is not None and not isinstance(targets, str):
            listed = layers if checks.is_listing(layers) else [layers]
            self._layers = [checks.integer("a layer in layers_to_transform", layer) for layer in listed]

    def includes(self, module: str, parameter: bool) -> bool:
        """A `parameter` is no module's linear layer."""
        if self._parameters(module) or self._parameters(f"{module}.weight"):
            return True
        if parameter or self._excluded(module) or not self._targeted(module):
            return False
        if not self._layers or module in self._whole_names:
            return True
        layer = re.search(r"\.(\d+)\.", module)
        return layer is not None and int(layer[1]) in self._layers


def parameter_matcher(settings: Mapping[str, Any]) -> Matcher:
    targets = settings.get("target_parameters") or []
    listed = checks.listing("the adapter's target_parameters", [*targets] if isinstance(targets, set) else targets)
    return _matcher("target_parameters", listed)


def read_targets(settings: Any) -> Targets | None:
    """None if they leave the choice to PEFT's default for the model."""
    settings = checks.mapping("the adapter's target settings", settings)
    return None if settings.get("target_modules") is None else Targets(settings)


class ModuleSetting:
    """A usual value, and others for the modules whose names end in a pattern. The first pattern to match wins."""

    def __init__(self, settings: Mapping[str, Any], usual: str, patterns: str) -> None:
        self._usual = checks.number(f"the adapter's {usual}", settings.get(usual), 0, 1e9, above=True)
        self._others: list[tuple[Matcher, float]] = []
        given = checks.mapping(patterns, settings.get(patterns) or {})
        if len(given) > _MAX_PATTERNS:
            raise ValueError(f"the adapter's {patterns} has {len(given)} patterns, and may have {_MAX_PATTERNS}")
        for pattern, value in given.items():
            number = checks.number(f"{patterns}[{pattern!r:.80}]", value, 0, 1e9, above=usual == "r")
            self._others.append((_matcher(patterns, rf"(.*\.)?({pattern})"), number))

    def of(self, module: str) -> float:
        return next((value for matches, value in self._others if matches(module)), self._usual)


def _matcher(setting: str, choice: Any) -> Matcher:
    """A string is a regular expression for whole names, and a list holds their ends."""
    if not isinstance(choice, str):
        ends = tuple(f".{end}" for end in checks.listing(f"the adapter's {setting}", choice))
        return lambda module: f".{module}".endswith(ends)
    return _Pattern(setting, choice)


class _Pattern:
    """It may have come in a request, so what it costs is bounded."""

    def __init__(self, setting: str, source: str) -> None:
        self._refusal, self._seconds_left = f"{source!r:.80} in {setting} cannot be matched", _MATCH_SECONDS
        if len(source) > _MAX_PATTERN_LENGTH:
            raise ValueError(f"{self._refusal}: it has more than {_MAX_PATTERN_LENGTH} characters")
        if "{" in source:  # counted repeats are written out
            check_cost(f"the adapter's {setting}", compile_pattern, source)
        try:
            self._pattern = compile_pattern(source)
        except ValueError as error:
            raise ValueError(f"{self._refusal}: {error}") from None

    def __call__(self, module: str) -> bool:
        began = time.thread_time()
        try:
            match = self._pattern.fullmatch(module, timeout=max(self._seconds_left, 0))
        except TimeoutError as error:
            raise ValueError(f"{self._refusal}: {error}") from None
        self._seconds_left -= time.thread_time() - began
        return match is not None


def compile_pattern(source: str) -> regex.Pattern[str]:
    try:
        return regex.compile(source, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, KeyError) as error:
        raise ValueError(str(error)) from None
