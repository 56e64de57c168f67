"""/v1/chat/completions"""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from rollout.calls.generate import Reply
from rollout.server.openai.exchange import Exchange, Json
from rollout.server.openai.schema import ChatRequest, StreamOptions
from rollout.server.openai.tools import CallReader, call_grammar, offered_functions, special_tags
from rollout.server.service import Service, check_template_options
from rollout.text.images import split_images


class Chat(Exchange):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body)
        self._body = body
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (None, body.max_completion_tokens):
                raise ValueError("max_tokens and max_completion_tokens are the same option; give one")
            self.sampling["max_new_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if body.logprobs:
            self.options.update(return_logprob=True, top_logprobs_num=body.top_logprobs)

        self._readers: defaultdict[int, CallReader] | None = None
        if functions := offered_functions(body):
            if self.tokenizer is None:
                raise ValueError("tools need a tokenizer, and the server has none")
            self._readers, tags = defaultdict(CallReader), special_tags(self.tokenizer)
            if tags and self.sampling.setdefault("skip_special_tokens", False):
                raise ValueError("skip_special_tokens would hide the calls of tools, whose tags are special tokens")
            if grammar := call_grammar(body, functions, self.sampling, tags):
                self.sampling.update(ebnf=grammar, json_schema=None)
        messages, self._images = split_images(body.messages or [])
        if not all(isinstance(source, str) for source in self._images):
            raise ValueError("each image part of a message needs its image as a string, such as a data URL")
        self.options["image_data"] = self._images or None
        self.prompts = [self._prompt(service, messages)]

    async def _generate(self, **streaming: Any) -> Any:
        body = self._body
        if self._images and (body.return_token_ids or (body.stream_options or StreamOptions()).continuous_usage_stats):
            # These need the images spelt out before the first reply, which costs processing them twice.
            tokenize = self._service.engine.tokenize
            self.prompts = [await asyncio.to_thread(tokenize, self.prompts[0], image_data=self._images)]
        try:
            return await super()._generate(**streaming)
        except ValueError as error:
            _, ours, reason = str(error).partition("ebnf is not valid: ")
            if not ours or body.ebnf:
                raise
            # The caller sent no grammar, and the lines of ours that follow would not help.
            reason = reason.splitlines()[0]
            raise ValueError(f"a schema in tools or response_format cannot be enforced: {reason}") from None

    def _prompt(self, service: Service, messages: list[Json]) -> list[int]:
        """With one placeholder for each image, so that none is read on the event loop."""
        body = self._body
        check_template_options(body.chat_template_kwargs)
        if body.input_ids is not None:
            return service.engine.tokenize(body.input_ids)
        if not messages:
            raise ValueError("messages must hold at least one message")
        flags = {name: getattr(body, name) for name in ("add_generation_prompt", "continue_final_message")}
        options = {**(body.chat_template_kwargs or {}), **{k: v for k, v in flags.items() if v is not None}}
        # As in SGLang, a model that may not call tools is not told of them.
        tools = None if body.tool_choice == "none" else body.tools or None
        return service.engine.tokenize([*map(_for_template, messages)], tools=tools, chat_template_kwargs=options)

    def describe_prompt(self) -> Json:
        return {"prompt_token_ids": self.prompts[0]} if self._body.return_token_ids else {}

    def opening(self) -> Json:
        """The `openai` package's stream helper needs the choices in order, and can count a first logprob twice."""
        return {"delta": {"role": "assistant", "content": "" if self._readers is None else None}, "logprobs": None}

    def content(self, index: int, reply: Reply, streaming: bool) -> Json:
        meta = reply["meta_info"]
        fields: Json = {"logprobs": {"content": self._logprobs(meta), "refusal": None} if self._body.logprobs else None}
        text, finish = reply.get("text", ""), meta["finish_reason"]
        calls: list[Json] = []
        if self._readers is not None:
            reader = self._readers[index]
            text, calls = reader.read(text, last=finish is not None)
            if reader.calls and finish and finish["type"] == "stop":
                fields["finish_reason"] = "tool_calls"
            if not text and (reader.calls or finish is None):  # a message that is only calls has no content
                text = None
        if not streaming:
            calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        said = {"content": text, "tool_calls": calls} if calls else {"content": text}
        return {**fields, "delta": said} if streaming else {**fields, "message": {"role": "assistant", **said}}

    def _logprobs(self, meta: Json) -> list[Json]:
        drawn = meta["output_token_logprobs"]
        tops = meta.get("output_top_logprobs") or [[]] * len(drawn)
        return [
            {**self._token(entry), "top_logprobs": [*map(self._token, top)]}
            for entry, top in zip(drawn, tops, strict=True)
        ]

    def _token(self, entry: list[Any]) -> Json:
        return {"token": self.spell(entry[1]), "logprob": entry[0], "bytes": list(self.piece(entry[1]))}


def _for_template(message: Json) -> Json:
    """OpenAI's spelling of a message, as chat templates expect it."""
    message = {key: value for key, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    for name in ("function_call", "audio"):
        if name in message:
            raise ValueError(f"a message has {name}, which is not supported")
    parts = message.get("content")
    if isinstance(parts, list):
        texts = [part for part in parts if part != {"type": "image"}]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in texts):
            raise ValueError("a message has a part that holds neither text nor an image")
        if len(texts) == len(parts):
            message["content"] = "\n".join(part["text"] for part in parts)
        elif any("type" not in part for part in texts):  # a template would drop it
            raise ValueError("each part of a message with an image needs a type")
    elif isinstance(parts, dict):
        raise ValueError("a message's content must be a string or a list of parts")
    # Some templates take the key alone for a call.
    if not isinstance(calls := message.pop("tool_calls", []), list):
        raise ValueError("a message's tool_calls must be a list")
    if calls:
        message["tool_calls"] = [*map(_with_parsed_arguments, calls)]
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """Templates print the arguments as JSON, so a string would be quoted twice."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
