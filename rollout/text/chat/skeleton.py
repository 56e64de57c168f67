"""A chat with a marker in the place of each text, so that a rendering shows what the template has lost."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout.text.chat.messages import REASONING_KEYS, is_parts, parsed_arguments
from rollout.text.chat.rewrites import Chat, answered_calls, with_fields
from rollout.text.chat.tools import Json, function_of

# A key and a value that no template asks for. They show only where a whole part is printed as data.
CANARY = "qzcanaryzq"
KEY = "qzkeyzq"  # of arguments and other data
_MARKER = re.compile(r"qz(\d+)zq")
_PYTHON_DICT = f"{{'{KEY}': "


def marker(number: int) -> str:
    return f"qz{number}zq"


def text_part(number: int) -> Json:
    return {"type": "text", "text": marker(number), CANARY: CANARY}


def count_markers(text: str) -> Counter[int]:
    return Counter(map(int, _MARKER.findall(text.lower())))


def prints_data(text: str) -> bool:
    """Whether it has a part as a dict, or any dict as Python writes it."""
    return CANARY in text or _PYTHON_DICT in text


class Mark(NamedTuple):
    what: str
    text: str  # that the marker stands for, if a template would print it as it is


class Skeleton:
    """Chats of one shape have equal skeletons. `reads` tells the other keys that can matter to the template."""

    def __init__(self, chat: Chat, reads: Callable[[Any], bool]) -> None:
        self.marks: list[Mark] = []
        self._reads = reads
        self._names: dict[str, int] = {}
        self._ids: dict[str, str] = {}
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        self.chat = Chat(messages, chat.tools and [*map(self._tool, chat.tools)])

    def faults(self, text: str) -> list[str]:
        """What the template would do wrong, going by its rendering of this skeleton in any of its forms."""
        counts = count_markers(text)
        faults = [f"drop {mark.what}" for number, mark in enumerate(self.marks) if not counts[number]]
        if prints_data(text):
            faults.append("print a message's parts or data as a Python or JSON object")
        if not faults and self._misnames_results(counts):
            faults.append("give a tool's result the name of another tool")
        return faults

    def _misnames_results(self, counts: Counter[int]) -> bool:
        """If each call has its result, each name shows equally often for each of its calls."""
        messages = self.chat.messages
        calls = Counter(function_of(call)["name"] for message in messages for call in message.get("tool_calls", ()))
        if len(answered_calls(messages)) < calls.total():
            return False
        shares = {counts[n] / calls[marker(n)] for n in self._names.values()}
        return len(shares) > 1

    def _mark(self, what: str, text: str = "") -> int:
        self.marks.append(Mark(what, text))
        return len(self.marks) - 1

    def _message(self, index: int, message: Json) -> Json:
        where = f"message {index} (role {message['role']!r:.40})"
        marked = {key: value for key, value in message.items() if key == "role" or self._reads(key)}
        if "content" in message:
            marked["content"] = self._content(where, message["content"])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(f"call {k} of {where}", c) for k, c in enumerate(message["tool_calls"])]
        if "tool_call_id" in message:
            marked["tool_call_id"] = self._id(message["tool_call_id"])
        if "name" in message:
            known = self._names.get(str(message["name"]))
            marked["name"] = "name" if known is None else marker(known)
        # Templates leave out earlier reasoning on purpose, so it has no marker.
        return marked | {key: "reasoning" for key in REASONING_KEYS if message.get(key)}

    def _content(self, where: str, content: Any) -> Any:
        if isinstance(content, str):
            return content and marker(self._mark(f"the content of {where}", content))
        if is_parts(content):
            return [self._part(f"part {k} of {where}", part) for k, part in enumerate(content)]
        value = marker(self._mark(f"the content of {where}"))
        if isinstance(content, dict):
            return {KEY: value, **{key: value for key in content if self._reads(key)}}
        return [{KEY: value}]

    def _part(self, what: str, part: Json) -> Json:
        marked = {key: value for key, value in part.items() if key == "type" or self._reads(key)}
        if part["type"] == "text":
            marked["text"] = part["text"] and marker(self._mark(what, part["text"]))
        return {**marked, CANARY: CANARY}

    def _call(self, what: str, call: Json) -> Json:
        function = function_of(call)
        if function["name"] not in self._names:
            self._names[function["name"]] = self._mark(what, function["name"])
        arguments: Any
        if parsed_arguments(function["arguments"]) is None:
            arguments = marker(self._mark(f"the arguments of {what}, which are not a JSON object"))
        else:
            arguments = {KEY: marker(self._mark(what))}
            arguments = json.dumps(arguments) if isinstance(function["arguments"], str) else arguments
        marked = with_fields(call, name=marker(self._names[function["name"]]), arguments=arguments)
        return {**marked, "id": self._id(call["id"])} if "id" in call else marked

    def _id(self, given: Any) -> str:
        """Templates ask for a length, or for letters and digits."""
        given = str(given)
        padding = "0" if given.isascii() and given.isalnum() else "_"
        return self._ids.setdefault(given, str(len(self._ids)).rjust(min(len(given), 64), padding))

    def _tool(self, tool: Json) -> Json:
        name = function_of(tool)["name"]
        return with_fields(tool, name=marker(self._mark(f"the tools: it has no place for them ({name!r:.80})", name)))
