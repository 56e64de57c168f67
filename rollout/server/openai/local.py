"""The chat route in the trainer's process, with a record of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from rollout.api.base import BaseEngine
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.context import openai_wording
from rollout.server.openai.handler import Json
from rollout.server.openai.parser_names import check_parser_names
from rollout.server.openai.schema import ChatRequest
from rollout.server.openai.sessions.record import Record, Trajectory
from rollout.text.chat.messages import read_chat, with_media
from rollout.text.chat.tools import read_tools


class Session:
    """Chats with an engine, a client or a pool, and records the ids as they were sampled. Any thread may call it."""

    def __init__(
        self, engine: BaseEngine, *, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        if not isinstance(engine, BaseEngine):
            raise ValueError(f"engine must be an engine, a client or a pool, not a {type(engine).__name__}")
        check_parser_names(tool_call_parser, reasoning_parser)
        self._host = _Host(engine, _Settings("default", tool_call_parser, reasoning_parser))
        self._record = Record()

    def chat(self, messages: Any, **fields: Any) -> Json:
        """Takes the fields of /v1/chat/completions, and gives its reply."""
        return self._prepare(messages, fields).whole_blocking()

    async def async_chat(self, messages: Any, **fields: Any) -> Json:
        handler = await asyncio.to_thread(self._prepare, messages, fields)
        return await handler.whole()

    def trajectories(self) -> list[Trajectory]:
        """Each has `input_ids`, `loss_mask`, `logprobs` and `weight_versions`, of one length."""
        return self._record.trajectories()

    def _prepare(self, messages: Any, fields: Json) -> ChatHandler:
        if fields.get("stream"):
            raise ValueError("stream is not supported in process; use a server's session")
        processor = fields.pop("custom_logit_processor", None)  # which may be a function here
        read = {"messages": with_media(*read_chat(messages)), "tools": read_tools(fields.get("tools"))}
        with openai_wording(self._host):
            handler = ChatHandler(self._host, ChatRequest.model_validate({**fields, **read}), self._record)
        if processor is not None:
            handler.sampling["custom_logit_processor"] = processor
        return handler


class _Settings(NamedTuple):
    served_model_name: str
    tool_call_parser: str | None
    reasoning_parser: str | None


class _Host(NamedTuple):
    """It has no limits beyond the engine's own."""

    engine: BaseEngine
    settings: _Settings

    def choose_adapter(self, model: str | None, lora_path: str | None = None) -> str | None:
        if model not in (None, self.settings.served_model_name):
            raise ValueError("model is not supported in process; name an adapter with lora_path")
        return lora_path or None

    def measure(self, prompts: int, sampling: Iterable[Any] = (), prompt_tokens: int = 0) -> int:
        return prompts

    def admit(self, samples: int) -> AbstractContextManager[None]:
        return nullcontext()

    def with_processors(self, options: Any) -> Any:
        return options
