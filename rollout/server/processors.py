"""The logit processors that a server is launched with."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

Processor = Callable[..., Any]


def parse_processors(entries: Iterable[str]) -> dict[str, str]:
    """From NAME=MODULE:OBJECT to the path of each name."""
    paths: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        module, _, attribute = path.partition(":")
        if not (name and module and attribute):
            raise ValueError(f"--logit-processors takes NAME=MODULE:OBJECT, not {entry!r}")
        if paths.setdefault(name, path) != path:
            raise ValueError(f"--logit-processors names {name!r} twice")
    return paths


def import_processor(path: str) -> Processor:
    """A class stands for an instance of it."""
    module, _, attribute = path.partition(":")
    try:
        found = getattr(import_module(module), attribute)
        processor: Processor = found() if isinstance(found, type) else found
    except Exception as error:  # a module is a program, and may raise anything
        raise ValueError(f"the logit processor {path} cannot be loaded: {error!r}") from error
    if not callable(processor):
        raise ValueError(f"the logit processor {path} is not callable")
    return processor
