"""The engine's options as flags. The engine checks their values."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from rollout.common.options import EngineOptions

BAD_INPUT = 2  # the exit status for a flag, a model or a file that is refused
UNSET: tuple[Any, ...] = (None, "None", [], ["None"])  # launch scripts print an option that is not set as None


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument("--model-path", "--model", metavar="MODEL", help="the same as MODEL")


def add_engine_flags(parser: argparse.ArgumentParser, only: Iterable[str] = ()) -> None:
    group = parser.add_argument_group("engine options")
    flags = EngineOptions.flags()
    for name in only or flags:
        kind, summary, aliases = flags[name]
        value: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": "VALUE"}
        if kind is list:
            value = {"nargs": "*", "metavar": "VALUE"}
        group.add_argument(flag(name), *aliases, default=None, help=summary, **value)


def model_name(args: argparse.Namespace) -> str:
    names = {args.model, args.model_path} - {None}
    if len(names) != 1 or "" in names:
        raise ValueError("give one model: a folder or a hub name")
    return str(names.pop())


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    values = {name: getattr(args, name, None) for name in EngineOptions.flags()}
    return {name: value for name, value in values.items() if value not in UNSET}
