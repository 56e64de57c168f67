"""/v1/chat/completions"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollout.api.generate import Reply
from rollout.common.modalities import as_arguments
from rollout.server.openai.context import check_length
from rollout.server.openai.effort import with_effort
from rollout.server.openai.handler import Handler, Json
from rollout.server.openai.host import Host
from rollout.server.openai.message import Messages, check_calls_are_known, parse_options
from rollout.server.openai.parsing.calls import DeepSeekV31
from rollout.server.openai.parsing.dialect import Dialect, dialect_of
from rollout.server.openai.schema import ChatRequest, StreamOptions
from rollout.server.openai.sessions.exchange import Exchange
from rollout.server.openai.sessions.record import Record
from rollout.server.openai.sessions.splice import Render
from rollout.server.openai.tools import constraints_of, offered_functions, with_tools_in_system_message
from rollout.server.service import check_template_options
from rollout.text.chat.messages import read_chat
from rollout.text.chat.rewrites import Chat, join_text_parts
from rollout.text.chat.tools import read_tools
from rollout.text.media.sources import Media

_ENDING_FLAGS = "add_generation_prompt", "continue_final_message"


class ChatHandler(Handler[ChatRequest]):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, service: Host, body: ChatRequest, record: Record | None = None, only_counts: bool = False
    ) -> None:
        """With the `record` of a session, the prompt goes on from its ids, and the choices are added to it."""
        super().__init__(service, body)
        self._record, self._only_counts = record, only_counts
        self._exchange: Exchange | None = None
        if record is not None:
            if body.input_ids is not None:
                raise ValueError("input_ids is not supported in a session, which makes the prompt from its messages")
            self.options.update(return_logprob=True, return_weight_versions=True)
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (None, body.max_completion_tokens):
                raise ValueError("max_tokens and max_completion_tokens are the same option; give one")
            self.sampling["max_new_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if body.logprobs:
            self.ask_for_logprobs(body.top_logprobs)
        check_template_options(body.chat_template_kwargs)
        if body.input_ids is not None and body.reasoning_effort is not None:
            raise ValueError("reasoning_effort is not supported with input_ids, which are the whole prompt")
        check_length(service, [body.input_ids])

        # The prompt has one placeholder for each image, video or audio clip, which the engine spells out.
        messages, media = read_chat(body.messages or [])
        messages = join_text_parts(Chat(messages)).messages
        for kind, sources in media.items():
            if not all(isinstance(source, str if kind == "image" else str | dict) for source in sources):
                raise ValueError(f"each {kind} part of a message needs its {kind} as a string, such as a data URL")
        self._media = as_arguments(media)
        self.options.update(self._media)
        if body.input_ids is None and not messages:
            raise ValueError("messages must hold at least one message")
        self._messages: Messages | None = None
        if self.tokenizer is None:
            self._prepare_ids(messages)
        else:
            self._prepare_text(messages, media)

    def _prepare_ids(self, messages: list[Json]) -> None:
        body = self._body
        functions = offered_functions(body)
        constraints_of(body, functions, None)  # for its checks
        if functions:
            raise ValueError("tools need a tokenizer, and the server has none")
        self.prompts = [self._service.engine.tokenize(messages if body.input_ids is None else body.input_ids)]

    def _prepare_text(self, messages: list[Json], media: Media) -> None:
        body, settings = self._body, self._service.settings
        dialect = dialect_of(self.tokenizer, settings.tool_call_parser, settings.reasoning_parser)
        functions = offered_functions(body)
        constraints = constraints_of(body, functions, self.sampling.get("json_schema"))
        if functions:
            check_calls_are_known(self.tokenizer, dialect, constraints)
        flags = {name: getattr(body, name) for name in _ENDING_FLAGS}
        options = {**(body.chat_template_kwargs or {}), **{k: v for k, v in flags.items() if v is not None}}
        if body.reasoning_effort is not None:
            options = with_effort(dialect, options, body.reasoning_effort)
        engine, tools = self._service.engine, body.tools if functions else None
        render = self._renderer(dialect, tools, options)
        prefilled = body.input_ids is not None or bool(options.get("continue_final_message"))
        if body.input_ids is not None:
            self.prompts = [engine.tokenize(body.input_ids)]
        elif self._record is None:
            self.prompts = [render(messages)]
        else:
            setting = self._adapter, tools, _without_ending(options)
            self._exchange = Exchange(
                self._record,
                engine,
                render,
                messages,
                media,
                setting,
                prefilled=prefilled,
                claims=not self._only_counts,
            )
            self.prompts = [self._exchange.prompt]
        check_length(self._service, self.prompts)
        position = dialect.position(self.prompts[0], prefilled=prefilled)
        parsing = parse_options(body, settings, dialect, functions, constraints, position)
        self._messages = Messages(self.tokenizer, parsing, constraints, self.sampling)

    def _renderer(self, dialect: Dialect, tools: list[Json] | None, options: Json) -> Render:
        def render(messages: list[Json], *, closed: bool = False) -> list[int]:
            shown = tools
            if tools and isinstance(dialect.calls, DeepSeekV31) and not dialect.shows_tools:
                messages, shown = with_tools_in_system_message(messages, read_tools(tools) or [], dialect.calls), None
            variables = {**_without_ending(options), "add_generation_prompt": False} if closed else options
            return self._service.engine.tokenize(messages, tools=shown, chat_template_kwargs=variables)

        return render

    async def spell_out_media(self) -> None:
        """In `prompts`, which costs processing them twice. A session's has them already."""
        if self._media and self._exchange is None:
            tokenize = self._service.engine.tokenize
            self.prompts = [await asyncio.to_thread(tokenize, self.prompts[0], **self._media)]

    async def _generate(self, **streaming: Any) -> Any:
        body = self._body
        if body.return_token_ids or (body.stream_options or StreamOptions()).continuous_usage_stats:
            await self.spell_out_media()  # these need them before the first reply
        return await super()._generate(**streaming)

    @contextmanager
    def _call(self) -> Iterator[Json]:
        try:
            with super()._call() as arguments:
                yield arguments
        except ValueError as error:
            _, ours, reason = str(error).partition(": ebnf ")
            if not ours or self._body.ebnf:
                raise
            # The caller sent no grammar, and the lines of ours that follow would not help.
            reason = reason.splitlines()[0]
            raise ValueError(f"a schema in tools or response_format cannot be enforced: its grammar {reason}") from None

    def _reply(self, replies: list[Reply]) -> Json:
        return {**super()._reply(replies), **self.prompt_logprobs(replies[0]["meta_info"])}

    def describe_prompt(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self._body.return_token_ids else {}

    def opening(self) -> Json:
        """The `openai` package's stream helper needs the choices in order, and can count a first logprob twice."""
        return {"delta": {"role": "assistant", "content": None if self._may_call else ""}, "logprobs": None}

    @property
    def _may_call(self) -> bool:
        return bool(self._body.tools) and self._body.tool_choice != "none"

    @property
    def in_session(self) -> bool:
        return self._record is not None

    def can_go_on(self, index: int) -> bool:
        return self._messages is None or self._messages.can_go_on(index)

    def content(self, index: int, reply: Reply, streaming: bool) -> Json:
        meta, finish = reply["meta_info"], reply["meta_info"]["finish_reason"]
        fields: Json = {"logprobs": {"content": self._logprobs(meta), "refusal": None} if self._body.logprobs else None}
        message: Json = {"content": ""}
        has_calls = False
        if self._messages is not None:
            message, has_calls = self._messages.read(index, reply)
        if self._exchange is not None:
            self._exchange.note(index, reply, message, self.can_go_on(index))
        if has_calls and finish and finish["type"] == "stop":
            fields["finish_reason"] = "tool_calls"
        if not message["content"] and (has_calls or (self._may_call and finish is None)):
            message["content"] = None  # a message that is only calls has no content
        if streaming:
            return {**fields, "delta": message}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {**fields, "message": {"role": "assistant", **message}}

    def _logprobs(self, meta: Json) -> list[Json]:
        sampled = meta["output_token_logprobs"]
        tops = meta.get("output_top_logprobs") or [[]] * len(sampled)
        return [
            {**self._token(entry), "top_logprobs": [*map(self._token, top[: self._body.top_logprobs or 0])]}
            for entry, top in zip(sampled, tops, strict=True)
        ]

    def _token(self, entry: list[Any]) -> Json:
        return {"token": self.spell(entry[1]), "logprob": entry[0], "bytes": list(self.piece(entry[1]))}


def _without_ending(options: Json) -> Json:
    return {name: value for name, value in options.items() if name not in _ENDING_FLAGS}
