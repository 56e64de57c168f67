"""The flags of `rollout serve`, which are also the options of `RolloutClient.launch`."""

from __future__ import annotations

import argparse
import dataclasses

from rollout.common.secret import KEY_VARIABLE
from rollout.protocol import flags, sglang_flags
from rollout.protocol.server_limits import ServerLimits


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser)
    add = parser.add_argument_group("server options").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s. Any other than loopback needs --api-key")
    add("--port", type=int, default=30000, help="default: %(default)s; 0 picks a free one")
    add("--api-key", type=_optional, help=f"wanted by every route but /health; default: ${KEY_VARIABLE}")
    add("--allow-no-api-key", action="store_true", help="serve on any address without a key")
    add("--allowed-origins", nargs="+", default=[], metavar="ORIGIN", help="web pages that may call the server (CORS)")
    add("--served-model-name", type=_optional, metavar="NAME", help="its name in the OpenAI routes; default: MODEL")
    add("--chat-template", type=_optional, metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add("--tool-call-parser", type=_optional, metavar="NAME", help="how the model writes calls; default: its own")
    add("--reasoning-parser", type=_optional, metavar="NAME", help="how the model marks reasoning; default: its own")
    add("--logit-processors", nargs="+", default=[], metavar="NAME=MODULE:OBJECT", help="those that requests may name")
    add("--incremental-streaming-output", action="store_true", help="/generate streams deltas")
    add("--file-storage-path", type=_optional, metavar="FOLDER", help="of /v1/files; default: ./rollout_storage")
    add("--watchdog-timeout", type=float, default=300, metavar="SECONDS", help="/health fails after so long a stall")
    add("--weight-version", type=_optional, metavar="VERSION", help="the number or label of the first weights")
    add("--max-loaded-loras", type=_count, metavar="N", help="beyond it, the adapter used longest ago is unloaded")
    add("--max-lora-rank", type=_count, metavar="N", help="refuse adapters of a higher rank")
    for limit in dataclasses.fields(ServerLimits):
        summary = f"{limit.metadata['what']}; default: %(default)s"
        add(flags.flag(limit.name), type=int, default=limit.default, metavar="N", help=summary)
    # RolloutClient.launch hands over a listening socket, and the server ends when that process does.
    add("--socket-fd", type=int, help=argparse.SUPPRESS)
    add("--owner-pid", type=int, help=argparse.SUPPRESS)
    add("--temporary-storage", help=argparse.SUPPRESS)
    flags.add_engine_flags(parser)
    sglang_flags.add_flags(parser)


def _optional(value: str) -> str | None:
    """Launch scripts print an option that is not set as None. As a key, it is what clients without one send."""
    return None if value == "None" else value


def _count(value: str) -> int | None:
    if value != "None" and not (value.isdecimal() and int(value)):
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number from 1 on")
    return None if value == "None" else int(value)
