"""A chat as plain dicts, with one spelling for each thing. Reading the result again changes nothing."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from rollout import checks
from rollout.text.chat.plain import Copier, fields, from_json, is_null, is_record, items, length, without_nulls
from rollout.text.chat.tools import Json, function_of
from rollout.text.images import MAX_IMAGES, PART_TYPES, check_message, split_part

MAX_MESSAGES = 10_000
MAX_PARTS = 10_000  # of one message
MAX_CALLS = 1024  # of one message

RESULT_ROLES = ("tool", "ipython", "function", "observation", "environment")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def is_chat(prompt: Any) -> bool:
    """Looks no further than the first entry."""
    if isinstance(prompt, Mapping):
        return checks.is_listing(prompt.get("role"))
    if not checks.is_listing(prompt) or not length(prompt):
        return False
    if hasattr(prompt, "columns"):
        return True
    first = next(iter(prompt))  # a Series would take [0] for a label
    return is_record(first) or _is_row(first) or (isinstance(first, str) and first.startswith("{"))


def is_parts(content: Any) -> bool:
    """Of a message that has been read. Any other list is data that a tool returned."""
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in ("text", "image") for part in content
    )


def read_chat(given: Any) -> tuple[list[Json], list[Any]]:
    """New messages with {"type": "image"} for each image, and the images in order: None where a part has none."""
    reader = _Reader()
    rows = _rows(given) if isinstance(given, Mapping) else items("the chat", given, MAX_MESSAGES)
    messages = []
    for index, row in enumerate(rows):
        try:
            messages.append(reader.message(row))
        except ValueError as error:
            raise type(error)(f"message {index}: {error}") from None
    if reader.padded:
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            function_of(call)["arguments"] = without_nulls(function_of(call)["arguments"])
    return messages, reader.images


def with_images(messages: list[Json], images: list[Any]) -> list[Json]:
    """Undoes what `read_chat` did to images."""
    sources = iter(images)

    def filled(part: Json) -> Json:
        source = next(sources) if part["type"] == "image" else None
        return part if source is None else {**part, "image": source}

    return [
        {**message, "content": [*map(filled, message["content"])]} if is_parts(message.get("content")) else message
        for message in messages
    ]


def _rows(columns: Mapping[Any, Any]) -> list[Json]:
    """`datasets` gives a Sequence of dicts as a dict of lists."""
    Copier("the chat").count(sum(length(column) for column in columns.values() if checks.is_listing(column)))
    lists = [items(f"the chat's {name!r}", column, MAX_MESSAGES) for name, column in columns.items()]
    if len(set(map(len, lists))) > 1:
        raise ValueError("a chat that is a dict of lists needs them all of one length")
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _is_row(value: Any) -> bool:
    """Of a DataFrame."""
    return hasattr(value, "iloc") and "role" in value


class _Reader:
    def __init__(self) -> None:
        self.images: list[Any] = []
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
        if "audio" in record:
            raise ValueError("it has audio, which is not supported")
        if record["role"] != "assistant" and "tool_calls" in fields(given):
            self.padded = True

        content, calls = record.pop("content", None), self._calls(record)
        message = self._copier.copy(record)
        if content is not None:
            message["content"] = self._content(content, message["role"])
        if refusal := message.pop("refusal", None):
            message["content"] = _followed_by(message.get("content"), refusal)
        if calls:
            message["tool_calls"] = calls
        elif "content" not in message:
            if message["role"] != "assistant":
                raise _not_a_message(given)
            message["content"] = ""  # as OpenAI's reply has it when the tokens ran out during the reasoning
        _share_reasoning(message)
        return message

    def _present(self, given: Any) -> Json:
        record = fields(given)
        self._copier.count(len(record))
        return {key: value for key, value in record.items() if not is_null(value)}

    def _content(self, given: Any, role: str) -> Any:
        if checks.is_listing(given):
            entries = items("its content", given, MAX_PARTS) if role not in RESULT_ROLES else self._entries(given)
            if role not in RESULT_ROLES or any(map(_is_part, entries)):
                return [*map(self._part, entries)] or ""
        content = self._copier.copy(given)
        if role not in RESULT_ROLES and not isinstance(content, str | dict):
            raise _not_a_message({"role": role, "content": given})
        return content if isinstance(content, str | dict | list) else json.dumps(content)

    def _entries(self, result: Any) -> list[Any]:
        self._copier.count(length(result))
        return items("its content", result, len(result))

    def _part(self, given: Any) -> Json:
        if isinstance(given, str):
            given = {"type": "text", "text": given}
        if not is_record(given):
            raise ValueError(f"a part of a message must be a dict with a type, not {reprlib.repr(given)}")
        part = split_part(self._present(given), self.images)
        if len(self.images) > MAX_IMAGES:
            raise ValueError(f"the chat has more than {MAX_IMAGES} images")
        if part.get("type") != "image" and not isinstance(part.get("text"), str):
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
        call = self._copier.copy(from_json("a call", given))
        if isinstance(call, dict):
            call = {key: value for key, value in call.items() if value is not None}
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise ValueError(f"each of its tool_calls needs a function with a name, unlike {reprlib.repr(given)}")
        if function is not call:
            # OpenAI's `parse` helpers add the second.
            function = {key: item for key, item in function.items() if item is not None and key != "parsed_arguments"}
            call = {**call, "function": function, "type": call.get("type", "function")}
        for key in ("parameters", "args", "input"):  # as Llama, LangChain and Anthropic name them
            if key in function:
                if "arguments" in function:
                    raise ValueError(f"a call has both 'arguments' and {key!r}; give one")
                function["arguments"] = function.pop(key)
        arguments = function.get("arguments", "")
        if isinstance(arguments, str) and arguments.strip() in ("", "null"):
            function["arguments"] = {}
        elif isinstance(arguments, str):
            self._copier.copy(parsed_arguments(arguments))  # only for the limits, which hold for what is in a string
        elif not isinstance(arguments, dict):
            raise ValueError(f"a call's arguments must be a dict or a string of JSON, not {reprlib.repr(arguments)}")
        return dict(call)


def parsed_arguments(arguments: Any) -> Json | None:
    """None for a string that holds no JSON object, as a model may write one."""
    try:
        parsed = from_json("arguments", arguments)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _is_part(entry: Any) -> bool:
    if not is_record(entry):
        return False
    present = {key: value for key, value in fields(entry).items() if not is_null(value)}
    return isinstance(kind := present.get("type"), str) and kind in PART_TYPES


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
