"""Other ways to write the same chat. Each looks only at its shape, and so does the same to it as to its skeleton."""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import count, takewhile
from typing import Any, NamedTuple

from rollout.text.chat.messages import REASONING_KEYS, RESULT_ROLES, is_parts, parsed_arguments
from rollout.text.chat.tools import SCHEMA_KEYS, Json, function_of


class Chat(NamedTuple):
    messages: list[Json]
    tools: list[Json] | None = None

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)

    def map_messages(self, change: Callable[[Json], Json]) -> Chat:
        return Chat([*map(change, self.messages)], self.tools)

    def map_calls(self, change: Callable[[Json], Json]) -> Chat:
        return self.map_messages(
            lambda m: {**m, "tool_calls": [*map(change, m["tool_calls"])]} if "tool_calls" in m else m
        )

    def map_tools(self, change: Callable[[Json], Json]) -> Chat:
        return Chat(self.messages, self.tools and [*map(change, self.tools)])


Rewrite = Callable[[Chat], Chat]

# Contents


def content_form(content: Any) -> str | None:
    """None for one that can be written in no other way."""
    if isinstance(content, str):
        return "string"
    if is_parts(content):
        if any(part["type"] != "text" for part in content):
            return None
        return "part" if len(content) == 1 else "parts"
    return None if content is None else type(content).__name__  # "dict" or "list"


def text_of(content: Any) -> str:
    if is_parts(content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def in_form(text: str, form: str) -> Any:
    return text if form == "string" else [{"type": "text", "text": text}]


def convert_contents(forms: Mapping[tuple[str, str | None], str], chat: Chat) -> Chat:
    """`forms` has the new form for a role and a present form."""

    def convert(message: Json) -> Json:
        form = forms.get((message["role"], content_form(message.get("content"))))
        return message if form is None else {**message, "content": in_form(text_of(message["content"]), form)}

    return chat.map_messages(convert)


def join_text_parts(chat: Chat) -> Chat:
    def join(message: Json) -> Json:
        joins = content_form(message.get("content")) in ("part", "parts")
        return {**message, "content": text_of(message["content"])} if joins else message

    return chat.map_messages(join)


def fill_content(chat: Chat) -> Chat:
    """Of messages that are only calls."""
    return chat.map_messages(lambda message: {"content": "", **message})


def null_empty_content(chat: Chat) -> Chat:
    """Some templates look for calls only in a message without content."""
    return chat.map_messages(lambda m: {**m, "content": None} if "tool_calls" in m and not m.get("content") else m)


# Roles


def rename_roles(roles: Mapping[str, str], chat: Chat) -> Chat:
    return chat.map_messages(lambda message: {**message, "role": roles.get(message["role"], message["role"])})


def merge_system_messages(chat: Chat) -> Chat:
    """Those with which the chat begins. One from further on would say something else there."""
    leading = _leading_system_messages(chat)
    if len(leading) < 2:
        return chat
    merged = {key: value for message in reversed(leading) for key, value in message.items()}
    text = "\n\n".join(text_of(message["content"]) for message in leading)
    merged["content"] = in_form(text, "string" if isinstance(merged["content"], str) else "part")
    return Chat([merged, *chat.messages[len(leading) :]], chat.tools)


def fold_system_messages(chat: Chat) -> Chat:
    """Into the user's first message."""
    leading = _leading_system_messages(chat)
    rest = chat.messages[len(leading) :]
    if not leading or not rest or rest[0]["role"] != "user" or not isinstance(rest[0].get("content"), str | list):
        return chat
    opening = "".join(text_of(message["content"]) + "\n\n" for message in leading)
    content = rest[0]["content"]
    content = opening + content if isinstance(content, str) else [*in_form(opening, "part"), *content]
    return Chat([{**rest[0], "content": content}, *rest[1:]], chat.tools)


def _leading_system_messages(chat: Chat) -> list[Json]:
    def is_system_text(message: Json) -> bool:
        has_text = content_form(message.get("content")) in ("string", "part", "parts")
        return message["role"] in ("system", "developer") and has_text and "tool_calls" not in message

    return list(takewhile(is_system_text, chat.messages))


# Calls and their results


def nested(entry: Json) -> Json:
    """A call or a tool, as OpenAI's chat API has it."""
    outer = {key: entry[key] for key in ("id",) if key in entry}
    function = entry.get("function") or _without(entry, "id", "type")
    function = {"parameters" if key in SCHEMA_KEYS else key: value for key, value in function.items()}
    return {**outer, "type": "function", "function": function}


def flat(entry: Json) -> Json:
    entry = nested(entry)
    return {**_without(entry, "type", "function"), **entry["function"]}


def arguments_as_object(call: Json) -> Json:
    parsed = parsed_arguments(function_of(call)["arguments"])
    return call if parsed is None else with_fields(call, arguments=parsed)


def arguments_as_string(call: Json) -> Json:
    return with_fields(call, arguments=text_of(function_of(call)["arguments"]))


def with_fields(entry: Json, **changes: Any) -> Json:
    """Of the function of a call or a tool."""
    function = {**function_of(entry), **changes}
    return {**entry, "function": function} if "function" in entry else function


def answered_calls(messages: list[Json]) -> dict[int, tuple[int, int]]:
    """For the index of each result, that of the message with its call, and the call's place in that message."""
    answers: dict[int, tuple[int, int]] = {}
    turn, answered = 0, set[int]()
    places: defaultdict[tuple[str, str | None], deque[int]] = defaultdict(deque)  # by what a result may name them
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            turn = index
            answered = set()
            places = defaultdict(deque)
            for place, call in enumerate(message["tool_calls"]):
                for key in (("id", call.get("id")), ("name", function_of(call)["name"]), ("name", None)):
                    places[key].append(place)
        elif message["role"] in RESULT_ROLES:
            by_id = "tool_call_id" in message and ("id", None) not in places
            waiting = places["id", message["tool_call_id"]] if by_id else places["name", message.get("name")]
            while waiting and waiting[0] in answered:
                waiting.popleft()
            if waiting:
                answers[index] = turn, waiting[0]
                answered.add(waiting[0])
    return answers


def name_results(chat: Chat) -> Chat:
    messages = list(chat.messages)
    for index, (turn, place) in answered_calls(messages).items():
        messages[index] = {"name": function_of(messages[turn]["tool_calls"][place])["name"], **messages[index]}
    return Chat(messages, chat.tools)


def renumber_calls(chat: Chat) -> Chat:
    """Ids of nine letters and digits, which suit the strictest rule. They stay the same as the chat grows."""
    answers = answered_calls(chat.messages)
    taken = set[str]()
    numbers = count()

    def renumbered(call: Json) -> Json:
        given = call.get("id", "")
        while given in taken or not re.fullmatch("[A-Za-z0-9]{9}", given):
            given = f"call{next(numbers):05x}"
        taken.add(given)
        return {**call, "id": given}

    messages = chat.map_calls(renumbered).messages
    for index, (turn, place) in answers.items():
        messages[index] = {**messages[index], "tool_call_id": messages[turn]["tool_calls"][place]["id"]}
    return Chat(messages, chat.tools)


def split_content_from_calls(chat: Chat) -> Chat:
    """What is said beside calls becomes a turn before them."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message.get("content"):
            messages += [_without(message, "tool_calls", *REASONING_KEYS), {**message, "content": ""}]
        else:
            messages.append(message)
    return Chat(messages, chat.tools)


def write_calls_into_content(chat: Chat) -> Chat:
    """In Hermes' format, as the model wrote them."""

    def written(call: Json) -> str:
        function = function_of(arguments_as_object(call))
        name = json.dumps(function["name"], ensure_ascii=False)
        arguments = text_of(function["arguments"])
        return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'

    def write(message: Json) -> Json:
        if "tool_calls" not in message or content_form(message.get("content") or "") is None:
            return message
        said = [text_of(message["content"])] if message.get("content") else []
        return {**_without(message, "tool_calls"), "content": "\n".join([*said, *map(written, message["tool_calls"])])}

    return chat.map_messages(write)


def split_calls(chat: Chat) -> Chat:
    """A turn for each call, followed by its result."""
    results = {call: index for index, call in answered_calls(chat.messages).items()}
    messages, moved = [], set()
    for turn, message in enumerate(chat.messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            messages += [] if turn in moved else [message]
            continue
        for place, call in enumerate(calls):
            said = message if place == 0 else {"role": message["role"], "content": ""}
            messages.append({**said, "tool_calls": [call]})
            if (turn, place) in results:
                messages.append(chat.messages[results[turn, place]])
                moved.add(results[turn, place])
    return Chat(messages, chat.tools)


# Tools


def complete_tools(chat: Chat) -> Chat:
    """OpenAI's API lets a function go without a description or parameters."""

    def complete(tool: Json) -> Json:
        function = function_of(tool)
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict):
            return tool
        parameters = {"type": "object", "properties": {}, **parameters}
        return with_fields(tool, description=function.get("description", ""), parameters=parameters)

    return chat.map_tools(complete)


def drop_key(key: str, chat: Chat) -> Chat:
    return chat.map_messages(lambda message: _without(message, key))


def _without(record: Json, *keys: str) -> Json:
    return {key: value for key, value in record.items() if key not in keys}
