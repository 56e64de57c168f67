"""`python -m integrations.llamafactory chat|api CONFIG.yaml [key=value ...]`, in place of `llamafactory-cli`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

import uvicorn
from llamafactory.chat import chat_model
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from integrations.llamafactory import ChatModel
from integrations.llamafactory.api import create_app

_USAGE = "usage: python -m integrations.llamafactory chat|api CONFIG.yaml [key=value ...]"


def chat(model: ChatModel) -> None:
    if not model.engine.can_generate:
        raise ValueError("a reward model cannot chat: serve it with the api command, or set stage=sft")
    chat_model.ChatModel = lambda: model  # its loop takes no model, and builds one by this name
    with suppress(EOFError, KeyboardInterrupt):
        chat_model.run_chat()


def api(model: ChatModel) -> None:
    # Other machines get in only with a key, or where that is asked for.
    host = os.getenv("API_HOST") or ("0.0.0.0" if os.getenv("API_KEY") else "127.0.0.1")
    uvicorn.run(create_app(model), host=host, port=int(os.getenv("API_PORT", "8000")))


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(_USAGE)
        return
    # LLaMA-Factory reads the rest of the command line itself.
    command = {"chat": chat, "api": api}.get(sys.argv.pop(1)) if len(sys.argv) > 2 else None
    if command is None:
        sys.exit(_USAGE)
    try:
        with ChatModel() as model:
            command(model)
    except (ValueError, OSError, YAMLError, OmegaConfBaseException) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
