"""A chat as plain dicts, with one spelling for each thing. Reading the result again changes nothing."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

from rollout.common import checks
from rollout.common.modalities import MEDIA_ARGUMENTS
from rollout.errors import ContextLengthError
from rollout.text.chat.parts import PART_TYPES, check_message, split_part
from rollout.text.chat.tools import Json, function_of, read_entry
from rollout.text.media.sources import Media
from rollout.text.plain import Copier, fields, from_json, holds_objects, is_null, is_record, items, length, unpadded

MAX_MESSAGES = 10_000
MAX_PARTS = 10_000  # of one message
MAX_CALLS = 1024  # of one message

RESULT_ROLES = ("tool", "ipython", "function", "observation", "environment")
_SILENT_ROLES = ("system", "developer", "user", *RESULT_ROLES)  # that make no calls
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# All that an assistant's message without content may hold. Any other key may be the content, misspelt.
_WITHOUT_TEXT = {"role", "name", "annotations", "tool_responses", "function_calls", *REASONING_KEYS}
_CALL_KEYS = {"id", "type", "index", "function", "name"}


def is_chat(prompt: Any) -> bool:
    """Looks no further than the first entry."""
    if isinstance(prompt, Mapping):
        return checks.is_listing(prompt.get("role"))
    if not holds_objects(prompt) or not length(prompt):
        return False
    if hasattr(prompt, "columns"):
        return True
    first = next(iter(prompt))  # a Series would take [0] for a label
    return is_record(first) or _is_row(first) or (isinstance(first, str) and first.startswith("{"))


def is_parts(content: Any) -> bool:
    """Of a message that has been read. Any other list is data that a tool returned."""
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and first.get("type") in ("text", *MEDIA_ARGUMENTS)


def read_chat(given: Any) -> tuple[list[Json], Media]:
    """New messages whose parts of media have only a type, and what those held: None where a part had nothing."""
    reader = _Reader()
    messages = []
    for index, row in enumerate(items("the chat", given, MAX_MESSAGES)):
        try:
            messages.append(reader.message(row))
        except ValueError as error:
            kind = ContextLengthError if isinstance(error, ContextLengthError) else ValueError
            raise kind(f"message {index}: {error}") from None
    if reader.padded:
        for message in messages:
            _unpad(message, from_pandas=hasattr(given, "dtype"))
    return messages, reader.media


def with_media(messages: list[Json], media: Media) -> list[Json]:
    """Undoes what `read_chat` did to media."""
    sources = {kind: iter(own) for kind, own in media.items()}

    def filled(part: Json) -> Json:
        kind = part["type"]
        source = next(sources[kind]) if kind in sources else None
        if source is None:
            return part
        return {**part, **source} if isinstance(source, dict) and kind in source else {**part, kind: source}

    return [
        {**message, "content": [*map(filled, message["content"])]} if is_parts(message.get("content")) else message
        for message in messages
    ]


def _unpad(message: Json, from_pandas: bool) -> None:
    for function in map(function_of, message.get("tool_calls", ())):
        function["arguments"] = unpadded(function["arguments"], from_pandas)
    if message["role"] in RESULT_ROLES:
        message["content"] = unpadded(message.get("content"), from_pandas)


def _is_row(value: Any) -> bool:
    """Of a DataFrame."""
    return hasattr(value, "iloc") and "role" in value


class _Reader:
    def __init__(self) -> None:
        self.media: Media = {}
        # A null among a call's arguments is an argument, unless the chat shows that it has been through a table.
        self.padded = False
        self._copier = Copier("the chat")

    def message(self, given: Any) -> Json:
        if isinstance(given, str) and given.startswith("{"):
            given = from_json("it", given)
        if _is_row(given):
            given = given.to_dict()
        record = self._present(given) if is_record(given) else {}
        if not isinstance(record.get("role"), str):
            raise _not_a_message(given)
        check_message(record)
        if record["role"] != "assistant" and fields(given).get("tool_calls", ()) is None:
            self.padded = True

        content = record.pop("content", None)
        calls = self._calls(record)
        message = self._copier.copy(record, strict=False)  # a row of a table may have columns of any type
        message |= {key: str(message[key]) for key in ("name", "tool_call_id") if key in message}
        if calls and message["role"] in _SILENT_ROLES:
            raise ValueError(f"it has tool_calls, but its role is {message['role']!r} and not 'assistant'")
        if content is not None:
            message["content"] = self._content(content, message)
        refusal = message.pop("refusal", None)
        if refusal:
            message["content"] = _followed_by(message.get("content"), refusal)
        if calls:
            message["tool_calls"] = calls
        elif "content" not in message:
            if message["role"] != "assistant" or not ("content" in fields(given) or message.keys() <= _WITHOUT_TEXT):
                raise _not_a_message(given)
            message["content"] = ""  # as OpenAI's reply has it when the tokens ran out during the reasoning
        _share_reasoning(message)
        return message

    def _present(self, given: Any) -> Json:
        record = fields(given)
        self._copier.count(len(record))
        return {key: value for key, value in record.items() if not is_null(value)}

    def _content(self, given: Any, message: Json) -> Any:
        if message["role"] in RESULT_ROLES:
            return self._result(given)
        if checks.is_listing(given) or (isinstance(given, Mapping) and checks.is_listing(given.get("type"))):
            parts = items("its content", given, MAX_PARTS)
            if parts and message["role"] == "assistant" and _type_of(parts[0]) == "thinking":
                if any(map(message.get, REASONING_KEYS)):
                    raise ValueError("it has reasoning both as a part and beside its content; give one")
                message["thinking"] = self._copier.copy(fields(parts.pop(0)).get("thinking"))
            return [*map(self._part, parts)] or ""
        content = self._copier.copy(given)
        if not isinstance(content, str | dict):
            raise _not_a_message({**message, "content": given})
        return content

    def _result(self, given: Any) -> Any:
        """Parts, or whatever data the tool returned."""
        if holds_objects(given) and any(_type_of(entry) in PART_TYPES for entry in islice(given, MAX_PARTS)):
            return [*map(self._part, items("its content", given, MAX_PARTS))]
        data = self._copier.copy(given)
        return data if isinstance(data, str | dict | list) else json.dumps(data)

    def _part(self, given: Any) -> Json:
        if isinstance(given, str):
            given = {"type": "text", "text": given}
        if not is_record(given):
            raise ValueError(f"a part of a message must be a dict with a type, not {reprlib.repr(given)}")
        part = split_part(self._present(given), self.media)
        if part.get("type") not in MEDIA_ARGUMENTS and not isinstance(part.get("text"), str):
            raise ValueError(f"it has a part that holds neither text nor an image: {reprlib.repr(given)}")
        return {"type": "text", **self._copier.copy(part)}

    def _calls(self, record: Json) -> list[Json]:
        """Takes them out of the record."""
        calls = items("tool_calls", record.pop("tool_calls", None), MAX_CALLS)
        if "function_call" in record:  # OpenAI's older form
            if calls:
                raise ValueError("it has both tool_calls and function_call; give one")
            calls = [{"function": record.pop("function_call")}]
        return [*map(self._call, calls)]

    def _call(self, given: Any) -> Json:
        call = read_entry(self._copier.copy(from_json("a call", given)))
        if call is None:
            raise ValueError(f"each of its tool_calls needs a function with a name, unlike {reprlib.repr(given)}")
        if "id" in call:
            call["id"] = str(call["id"])
        function = function_of(call)
        if function is not call:
            function.pop("parsed_arguments", None)  # which OpenAI's `parse` helpers add
            function = {"name": function["name"], **function}  # as models write it, and unlike OpenAI's dumps
            call = {**call, "function": function, "type": call.get("type", "function")}
        for key in ("parameters", "args", "input"):  # as Llama, LangChain and Anthropic name them
            if key in function:
                if "arguments" in function:
                    raise ValueError(f"a call has both 'arguments' and {key!r}; give one")
                function["arguments"] = function.pop(key)
        if "arguments" not in function and (others := {*call, *function} - _CALL_KEYS):
            raise ValueError(f"a call's function has no 'arguments', but there is {min(map(repr, others)):.40}")
        arguments = function.get("arguments", "")
        if isinstance(arguments, str) and arguments.strip() in ("", "null"):
            function["arguments"] = {}
        elif isinstance(arguments, str):
            self._copier.copy(parsed_arguments(arguments))  # only for the limits, which hold for what is in a string
        elif not isinstance(arguments, dict):
            raise ValueError(f"a call's arguments must be a dict or a string of JSON, not {reprlib.repr(arguments)}")
        return call


def parsed_arguments(arguments: Any) -> Json | None:
    """None for a string that holds no JSON object, as a model may write one."""
    try:
        parsed = from_json("arguments", arguments)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _type_of(part: Any) -> str | None:
    kind = fields(part).get("type") if is_record(part) else None
    return kind if isinstance(kind, str) else None


def _followed_by(content: Any, text: str) -> Any:
    if not content:
        return text
    parts = content if is_parts(content) else [{"type": "text", "text": content}]
    return [*parts, {"type": "text", "text": text}]


def _share_reasoning(message: Json) -> None:
    """Each template reads one of the keys, and leaves the others alone."""
    given = [message[key] for key in REASONING_KEYS if message.get(key)]
    if not all(isinstance(text, str) for text in given):
        raise ValueError(f"its reasoning must be a string, not {reprlib.repr(given[0])}")
    if len(set(given)) > 1:
        raise ValueError(f"it has different texts under {' and '.join(filter(message.get, REASONING_KEYS))}; give one")
    if given:
        message.update(dict.fromkeys(REASONING_KEYS, given[0]))


def _not_a_message(given: Any) -> ValueError:
    return ValueError(f"a chat message must be a dict with a role and content, not {reprlib.repr(given)}")
