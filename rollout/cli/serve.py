"""`rollout serve`: its flags, and the checks that come before the model loads."""

from __future__ import annotations

import argparse
import dataclasses
import ipaddress
import os
import socket
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rollout.cli import flags, sglang_flags
from rollout.server.owner import follow_owner
from rollout.server.settings import Limits, Settings

KEY_VARIABLE = "ROLLOUT_API_KEY"
_BACKLOG = 65535  # RL clients open thousands of connections at once; the kernel has its own cap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_argument(parser)
    add = parser.add_argument_group("server options").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s. Any other than loopback needs --api-key")
    add("--port", type=int, default=30000, help="default: %(default)s; 0 picks a free one")
    add("--api-key", help=f"wanted by every route but /health; default: ${KEY_VARIABLE}")
    add("--allow-no-api-key", action="store_true", help="serve on any address without a key")
    add("--allowed-origins", nargs="+", default=[], metavar="ORIGIN", help="web pages that may call the server (CORS)")
    add("--served-model-name", metavar="NAME", help="the model's name in the OpenAI routes; default: MODEL")
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add("--tool-call-parser", choices=["qwen", "qwen25", "hermes"], help="all name the one format that is parsed")
    add("--logit-processors", nargs="+", default=[], metavar="NAME=MODULE:OBJECT", help="those that requests may name")
    add("--incremental-streaming-output", action="store_true", help="/generate streams deltas")
    add("--file-storage-path", metavar="FOLDER", help="for /v1/files and /v1/batches; default: ./rollout_storage")
    add("--watchdog-timeout", type=float, default=300, metavar="SECONDS", help="/health fails after so long a stall")
    for limit in dataclasses.fields(Limits):
        summary = f"{limit.metadata['what']}; default: %(default)s"
        add(flags.flag(limit.name), type=int, default=limit.default, metavar="N", help=summary)
    # RolloutClient.launch hands over a listening socket, and the server ends when that process does.
    add("--socket-fd", type=int, help=argparse.SUPPRESS)
    add("--owner-pid", type=int, help=argparse.SUPPRESS)
    flags.add_engine_flags(parser)
    sglang_flags.add_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.owner_pid is not None:
        follow_owner(args.owner_pid)
    model = flags.model_name(args)
    sglang_flags.settle(args)
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise ValueError(f'the server needs {", ".join(missing)}: install the extra, with pip install ".[server]"')
    key = os.environ.get(KEY_VARIABLE) or None if args.api_key is None else args.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() and key):
        raise ValueError("the API key must be printable ASCII, not empty, and without spaces at its ends")

    given = args.socket_fd is not None
    with socket.socket(fileno=args.socket_fd) if given else listen(args.host, args.port) as listener:
        listener.set_inheritable(False)
        host, port = listener.getsockname()[:2]
        if key is None and not args.allow_no_api_key and not ipaddress.ip_address(host).is_loopback:
            raise ValueError(
                f"on {args.host}, other machines could replace the weights: "
                "pass --api-key, or --allow-no-api-key if you trust the whole network"
            )
        settings = Settings(
            model_path=model,
            engine_options=flags.engine_options(args),
            served_model_name=args.served_model_name or model,
            host=host,
            port=port,
            api_key=key,
            allowed_origins=tuple(args.allowed_origins),
            chat_template=args.chat_template,
            logit_processors=dict(map(_import_processor, args.logit_processors)),
            incremental_streaming_output=args.incremental_streaming_output,
            file_storage_path=args.file_storage_path,
            temporary_storage=args.file_storage_path is None and args.owner_pid is not None,
            watchdog_timeout=args.watchdog_timeout,
            enable_memory_saver=bool(args.enable_memory_saver),
            limits=Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)}),
        )
        from rollout.server.process import serve

        serve(settings, listener)
    return 0


def listen(host: str, port: int) -> socket.socket:
    """Takes the port at once, so that a clash shows before the model loads and no other server can slip in."""
    try:
        if not 0 <= port < 1 << 16:
            raise ValueError(f"the port must be between 0 and 65535, not {port}")
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _import_processor(entry: str) -> tuple[str, Any]:
    name, _, path = entry.partition("=")
    module, _, attribute = path.partition(":")
    if not (name and module and attribute):
        raise ValueError(f"--logit-processors takes NAME=MODULE:OBJECT, not {entry!r}")
    try:
        processor = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the logit processor {name!r} cannot be imported: {error}") from error
    if not callable(processor):
        raise ValueError(f"the logit processor {name!r} is not callable")
    return name, processor() if isinstance(processor, type) else processor
