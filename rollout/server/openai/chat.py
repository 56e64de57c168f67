"""/v1/chat/completions"""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from rollout.calls.generate import Reply
from rollout.server.openai.exchange import Exchange, Json, spell
from rollout.server.openai.schema import ChatRequest
from rollout.server.openai.tools import CallReader, call_grammar, offered_functions
from rollout.server.service import Service, check_template_options


class Chat(Exchange):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body)
        self._body = body
        if body.max_completion_tokens is not None:
            self.sampling["max_new_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if body.logprobs:
            self.options.update(return_logprob=True, top_logprobs_num=body.top_logprobs)

        self._readers: defaultdict[int, CallReader] | None = None
        if functions := offered_functions(body):
            self._readers = defaultdict(CallReader)
            self.sampling.setdefault("skip_special_tokens", False)  # the tags may be special tokens
            if grammar := call_grammar(body, functions, self.sampling):
                self.sampling.update(ebnf=grammar, json_schema=None)
        self.prompts = [self._prompt(service)]

    def _prompt(self, service: Service) -> list[int]:
        body = self._body
        if body.input_ids is not None:
            return service.engine.tokenize(body.input_ids)
        if not body.messages:
            raise ValueError("messages must hold at least one message")
        check_template_options(body.chat_template_kwargs)
        flags = {name: getattr(body, name) for name in ("add_generation_prompt", "continue_final_message")}
        options = {**(body.chat_template_kwargs or {}), **{k: v for k, v in flags.items() if v is not None}}
        # As in SGLang, a model that may not call tools is not told of them.
        tools = None if body.tool_choice == "none" else body.tools or None
        return service.engine.tokenize([*map(_for_template, body.messages)], tools=tools, chat_template_kwargs=options)

    def describe_prompt(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self._body.return_token_ids else {}

    def content(self, index: int, reply: Reply, first: bool, streaming: bool) -> Json:
        meta, message = reply["meta_info"], {"role": "assistant"} if first else {}
        fields: Json = {"logprobs": {"content": self._logprobs(meta), "refusal": None} if self._body.logprobs else None}
        text, finish = reply.get("text", ""), meta["finish_reason"]
        calls: list[Json] = []
        if self._readers is not None:
            reader = self._readers[index]
            text, calls = reader.read(text, last=finish is not None)
            if reader.calls and finish and finish["type"] == "stop":
                fields["finish_reason"] = "tool_calls"
        if not streaming:
            calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        said = {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        return {**fields, "delta" if streaming else "message": {**message, **said}}

    def _logprobs(self, meta: Json) -> list[Json]:
        drawn = meta["output_token_logprobs"]
        tops = meta.get("output_top_logprobs") or [[]] * len(drawn)
        return [
            {**self._token(entry), "top_logprobs": [*map(self._token, top)]}
            for entry, top in zip(drawn, tops, strict=True)
        ]

    def _token(self, entry: list[Any]) -> Json:
        piece = self.piece(entry[1])
        return {"token": spell(piece), "logprob": entry[0], "bytes": list(piece)}


def _for_template(message: Json) -> Json:
    """OpenAI's spelling of a message, as chat templates expect it."""
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    parts = message.get("content")
    if isinstance(parts, list):
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"a message has a part of type {kind!r:.40} without text; the model reads only text")
        message["content"] = "\n".join(part["text"] for part in parts)
    elif isinstance(parts, dict):
        raise ValueError("a message's content must be a string or a list of parts")
    if isinstance(calls := message.get("tool_calls"), list):
        message.update(content=message.get("content", ""), tool_calls=[*map(_with_parsed_arguments, calls)])
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """Templates print the arguments as JSON, so a string would be quoted twice."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
