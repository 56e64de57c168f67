"""Which modules an adapter's settings choose, and the rank and alpha that they give each, by PEFT's rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import regex

from rollout import checks

TARGET_KEYS = ("target_modules", "exclude_modules", "layers_to_transform")

Matcher = Callable[[str], bool]


class Targets:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        targets, layers = settings["target_modules"], settings.get("layers_to_transform")
        every = isinstance(targets, str) and targets.lower() == "all-linear"
        self._targeted = _matcher("target_modules", ".*" if every else targets)
        self._excluded = _matcher("exclude_modules", settings.get("exclude_modules") or [])
        self._whole_names = set() if isinstance(targets, str) else set(map(str, targets))
        self._layers: list[int] = []
        if layers is not None and not isinstance(targets, str):
            listed = layers if checks.is_listing(layers) else [layers]
            self._layers = [checks.integer("a layer in layers_to_transform", layer) for layer in listed]

    def includes(self, module: str) -> bool:
        if self._excluded(module) or not self._targeted(module):
            return False
        if not self._layers or module in self._whole_names:
            return True
        layer = re.search(r"\.(\d+)\.", module)
        return layer is not None and int(layer[1]) in self._layers


def read_targets(settings: Any) -> Targets | None:
    """None if they leave the choice to PEFT's default for the model."""
    settings = checks.mapping("the adapter's target settings", settings)
    return None if settings.get("target_modules") is None else Targets(settings)


class ModuleSetting:
    """A usual value, and others for the modules whose names end in a pattern. The first pattern to match wins."""

    def __init__(self, settings: Mapping[str, Any], usual: str, patterns: str) -> None:
        self._usual = checks.number(f"the adapter's {usual}", settings.get(usual), 0, 1e9, above=True)
        self._others: list[tuple[Matcher, float]] = []
        for pattern, value in checks.mapping(patterns, settings.get(patterns) or {}).items():
            number = checks.number(f"{patterns}[{pattern!r:.80}]", value, 0, 1e9, above=usual == "r")
            self._others.append((_matcher(patterns, rf"(.*\.)?({pattern})"), number))

    def of(self, module: str) -> float:
        return next((value for matches, value in self._others if matches(module)), self._usual)


def _matcher(setting: str, choice: Any) -> Matcher:
    """A string is a regular expression for whole names, and a list holds their ends."""
    if not isinstance(choice, str):
        ends = tuple(f".{end}" for end in checks.listing(f"the adapter's {setting}", choice))
        return lambda module: f".{module}".endswith(ends)
    refusal = f"{choice!r:.80} in {setting} cannot be matched"
    try:
        pattern = regex.compile(choice)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{refusal}: {error}") from None

    def matches(module: str) -> bool:
        try:
            return pattern.fullmatch(module, timeout=1) is not None
        except TimeoutError as error:
            raise ValueError(f"{refusal}: {error}") from None

    return matches
