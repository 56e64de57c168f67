"""`rollout serve`: the checks that come before the model loads."""

from __future__ import annotations

import argparse
import dataclasses
import ipaddress
import logging
import os
import re
import socket
from importlib.util import find_spec

from rollout.common import checks
from rollout.common.secret import KEY_VARIABLE, find_secret
from rollout.protocol import flags, sglang_flags
from rollout.protocol.server_flags import add_server_flags
from rollout.protocol.server_limits import ServerLimits
from rollout.protocol.sockets import listen
from rollout.server.openai.parser_names import check_parser_names
from rollout.server.owner import follow_owner
from rollout.server.processors import parse_processors
from rollout.server.settings import Settings

logger = logging.getLogger("rollout")

_SERVER_PACKAGES = ("fastapi", "uvicorn", "httptools", "prometheus_client")
_CUMEM_VARIABLE = "NCCL_CUMEM_ENABLE"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.owner_pid is not None:
        follow_owner(args.owner_pid, args.temporary_storage)
    model = flags.model_name(args)
    sglang_flags.translate(args)
    sets_cumem = _CUMEM_VARIABLE not in os.environ
    if args.socket_fd is None:  # a launched server has its trainer's environment
        # Trainers on this machine must agree. slime, verl and AReaL turn it off, because SGLang's server does.
        os.environ.setdefault(_CUMEM_VARIABLE, "0")
    if args.node_rank:
        return _run_node(args)
    missing = [name for name in _SERVER_PACKAGES if find_spec(name) is None]
    if missing:
        raise ValueError(f'the server needs {", ".join(missing)}: install the extra, with pip install ".[server]"')
    key = (os.environ.get(KEY_VARIABLE) or None) if args.api_key is None else args.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() and key):
        raise ValueError("the API key must be printable ASCII, not empty, and without spaces at its ends")
    local_only = key is None and not args.allow_no_api_key
    check_parser_names(args.tool_call_parser, args.reasoning_parser)

    given = args.socket_fd is not None
    with socket.socket(fileno=args.socket_fd) if given else listen(args.host, args.port) as listener:
        listener.set_inheritable(False)
        host, port = listener.getsockname()[:2]
        if local_only and not ipaddress.ip_address(host).is_loopback:
            raise ValueError(
                f"on {args.host}, other machines could replace the weights: "
                "pass --api-key, or --allow-no-api-key if you trust the whole network"
            )
        if local_only:
            logger.warning("Without an API key, every user of this machine may call the server and replace its weights")
        limits = {limit.name: getattr(args, limit.name) for limit in dataclasses.fields(ServerLimits)}
        settings = Settings(
            model_path=model,
            engine_options=flags.engine_options(args),
            served_model_name=args.served_model_name or model,
            host=host,
            port=port,
            api_key=key,
            allowed_origins=tuple(map(_origin, args.allowed_origins)),
            local_names=(args.host, socket.gethostname()) if local_only else None,
            chat_template=args.chat_template,
            tool_call_parser=args.tool_call_parser,
            reasoning_parser=args.reasoning_parser,
            logit_processors=parse_processors(args.logit_processors),
            incremental_streaming_output=args.incremental_streaming_output,
            file_storage_path=args.file_storage_path,
            temporary_storage=args.temporary_storage,
            watchdog_timeout=checks.number("--watchdog-timeout", args.watchdog_timeout, 0, 1e9, above=True),
            enable_memory_saver=bool(args.enable_memory_saver),
            enable_return_routed_experts=bool(args.enable_return_routed_experts),
            quant_method=args.quant_method,
            weight_version=args.weight_version or None,
            max_loaded_loras=args.max_loaded_loras,
            max_lora_rank=args.max_lora_rank,
            sets_cumem=sets_cumem,
            limits=ServerLimits(**limits),
        )
        from rollout.server.process import serve

        serve(settings, listener)
    return 0


def _run_node(args: argparse.Namespace) -> int:
    """The model and every other option come from node 0."""
    from rollout.common.options import EngineOptions
    from rollout.core.placement import place
    from rollout.distributed.launch import run_node

    options = EngineOptions.parse({**flags.engine_options(args), "dist_secret": find_secret(api_key=args.api_key)})
    run_node(options, place(options, None))
    return 0


def _origin(value: str) -> str:
    """As a browser sends it; any other spelling would never match."""
    if value != "*" and not re.fullmatch(r"[\w+.-]+://[^/\s*,\"]+/?", value):
        raise ValueError(f"--allowed-origins takes origins like https://example.com:8080, or *, not {value!r}")
    return value.removesuffix("/").lower()
