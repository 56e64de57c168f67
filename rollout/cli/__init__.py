"""The command line. Its modules import torch only once the flags are known to be good."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from rollout.errors import OutOfMemoryError, StateError
from rollout.protocol.flags import BAD_INPUT

INTERRUPTED = 130

_COMMANDS = {
    "serve": "serve a model with SGLang's and OpenAI's protocols",
    "generate": "sample completions for a JSON Lines file of prompts",
    "doctor": "check that the engine works on this machine",
}
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout", description="An LLM generation engine for RL training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.description = f"{summary[0].upper()}{summary[1:]}."
        command.add_argument("--log-level", type=str.lower, default="info", choices=_LOG_LEVELS, help="default: info")
        module = import_module(f".{name}", __name__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args, unknown = make_parser().parse_known_args(argv)
    _log_to_stderr(args.log_level)
    try:
        if unknown:
            # Not their values: one may be a key behind a misspelt flag.
            flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
            problem = f"unknown flag {', '.join(flags)}" if flags else "too many arguments"
            raise ValueError(f"{problem}; see rollout {args.command} --help")
        return int(args.run(args))
    except (ValueError, OSError, OutOfMemoryError, StateError) as error:
        logging.getLogger("rollout").debug("Raised here:", exc_info=True)
        print(f"rollout {args.command}: error: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _log_to_stderr(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("rollout").setLevel(level.upper())
