"""What a template makes of each role and each form of content, call and tool, found by rendering small chats."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rollout.text.chat import rewrites
from rollout.text.chat.messages import RESULT_ROLES
from rollout.text.chat.rewrites import Chat, Rewrite, content_form
from rollout.text.chat.skeleton import KEY, count_markers, marker, prints_data, text_part
from rollout.text.chat.tools import SCHEMA_KEYS, Json, function_of

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "ai": "assistant", "bot": "assistant"}
_NO_ROLE = "qzrolezq"
_ID = "call00000"
_CONTENTS: dict[str, Any] = {
    "string": marker(0),
    "part": [text_part(0)],
    "parts": [text_part(0), text_part(1)],
    "dict": {KEY: marker(0)},
    "list": [{KEY: marker(0)}],
}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "text"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "name", "description": "text", "parameters": _SCHEMA}}
_HERMES_CALL = re.compile(r"<tool_call>\W+name\W[^}]*arguments")
_CACHED_TEXTS = 1024


class Probes:
    """Where no form works, the given one stays: the template may only dislike the small chat."""

    def __init__(self, render: Callable[[Chat], str], with_tools: bool) -> None:
        """A template for tools may fail without any."""
        self._render, self._tools = render, [_TOOL] if with_tools else None
        self._texts: dict[str, str] = {}

    def rewrites_for(self, chat: Chat) -> list[Rewrite]:
        """Those that do not depend on where in the chat a thing stands."""
        plan: list[Rewrite] = []
        # SmolLM3's asks the model for Hermes' calls, and expects earlier ones as text.
        if chat.has_calls and self._asks_for_hermes_calls() and not self.shows_calls():
            plan.append(rewrites.write_calls_into_content)
            chat = rewrites.write_calls_into_content(chat)
        given = dict.fromkeys(message["role"] for message in chat.messages)
        roles = {role: self._role(role) for role in given}
        if any(new != role for role, new in roles.items()):
            plan.append(partial(rewrites.rename_roles, roles))
        contents = {(roles[message["role"]], content_form(message.get("content"))) for message in chat.messages}
        forms: dict[tuple[str, str | None], str]
        forms = {(role, form): new for role, form in contents if form and (new := self._form(role, form)) != form}
        if forms:
            plan.append(partial(rewrites.convert_contents, forms))
        if chat.has_calls:
            plan.append(partial(Chat.map_calls, change=self._call_writer()))
            if self._needs_result_names():
                plan.append(rewrites.name_results)
        if chat.tools:
            plan.append(partial(Chat.map_tools, change=self._tool_writer(chat.tools)))
        return plan

    def _text(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """Empty if the template raises."""
        key = repr((messages, tools))
        text = self._texts.get(key)
        if text is None:
            try:
                text = self._render(Chat(messages, tools or self._tools))
            except Exception:
                text = ""
            if len(self._texts) >= _CACHED_TEXTS:
                self._texts.clear()
            self._texts[key] = text
        return text

    # Contents

    def _form(self, role: str, given: str) -> str:
        if given == "dict" and role not in RESULT_ROLES:  # only a template made for it can say what it means
            return given
        for form in (given, "string", "part"):
            text = self._text(self._around({"role": role, "content": _CONTENTS[form]}))
            if _shows(text, (0, 1) if form == "parts" else (0,)):
                return form
        return given

    def _say(self, role: str, text: str) -> Json:
        return {"role": role, "content": rewrites.in_form(text, self._form(role, "string"))}

    def _around(self, message: Json, like: str | None = None) -> list[Json]:
        """The smallest chat in which a message of its role, or of the role that it is `like`, has a place."""
        role = like or message["role"]
        if role == "user":
            return [message]
        question = self._say("user", "question")
        if role in ("system", "developer"):
            return [message, question]
        if role in RESULT_ROLES:
            turn = self._calling(self._call_writer()(_call({KEY: "value"})))
            return [question, turn, {"name": marker(2), "tool_call_id": _ID, **message}]
        return [question, message]

    # Roles

    def _role(self, role: str) -> str:
        if role in ("system", "user", "assistant"):
            return role
        if role == "developer":
            return role if self._knows(role, "system") else "system"
        if role in RESULT_ROLES:
            return self._result_role(role)
        places = ("system", "user", "assistant")
        if any(self._knows(role, like) for like in places):
            return role
        # Templates that print any role as it stands would pass these on to a model that has never seen them.
        word = role.strip().lower()
        if word != role and word in (*_ROLES, *RESULT_ROLES):
            raise ValueError(f"a role is one word in lower case, such as {word!r}, not {role!r:.40}")
        close = difflib.get_close_matches(word[:40], _ROLES, n=1, cutoff=0.75) if word.isalpha() else []
        meant = _OTHER_NAMES.get(word, close[0] if close else None)
        if meant is None and word and any(_NO_ROLE in self._as_role(_NO_ROLE, like) for like in places):
            return role
        raise ValueError(
            f"the chat template does not know the role {role!r:.40}" + (f"; did you mean {meant!r}?" if meant else "")
        )

    def _result_role(self, given: str) -> str:
        known = next((role for role in (given, *RESULT_ROLES) if self._knows(role, "tool")), None)
        if known is not None:
            return known
        text = self._as_role(given, "tool")
        if text and self._as_role("assistant", "tool") == text != self._as_role("user", "tool"):
            raise ValueError(f"the chat template would give a message of role {given!r} as the assistant's words")
        return given

    def _knows(self, role: str, like: str) -> bool:
        """Whether it shows such a message, and otherwise than one whose role is any word."""
        text = self._as_role(role, like)
        return bool(text) and text != self._as_role(_NO_ROLE, like).replace(_NO_ROLE, role.lower())

    def _as_role(self, role: str, like: str) -> str:
        """In lower case, since some templates capitalise the role. Empty if the message does not show."""
        for form in ("string", "part"):
            text = self._text(self._around({"role": role, "content": _CONTENTS[form]}, like))
            if _shows(text, (0,)):
                return text.lower()
        return ""

    # Calls

    def _calling(self, call: Json) -> Json:
        return {**self._say("assistant", ""), "tool_calls": [call]}

    def _as_call(self, call: Json) -> str:
        """Empty unless the call shows."""
        given = Chat([self._say("user", "question"), self._calling(call)])
        result = {"role": "tool", "name": "name", "tool_call_id": _ID, "content": "result"}
        for chat in (given, rewrites.null_empty_content(given)):
            for text in (self._text(chat.messages), self._text([*chat.messages, result])):
                if _shows(text, (2, 3)) and f"'name': '{marker(2)}'" not in text:
                    return text
        return ""

    def shows_calls(self) -> bool:
        return bool(self._as_call(self._call_writer()(_call({KEY: marker(3)}))))

    def _asks_for_hermes_calls(self) -> bool:
        return bool(_HERMES_CALL.search(self._text([self._say("user", "question")], [_TOOL])))

    def _call_writer(self) -> Callable[[Json], Json]:
        """What gives a call the nesting, and its arguments the type, in which the template shows them."""
        arguments = {KEY: marker(3)}
        texts = {
            (shape, kind): self._as_call(shape(_call(arguments if kind is dict else json.dumps(arguments))))
            for shape in (rewrites.nested, rewrites.flat)
            for kind in (dict, str)
        }
        shapes = [shape for shape in (rewrites.nested, rewrites.flat) if texts[shape, dict] or texts[shape, str]]
        if not shapes:
            return rewrites.arguments_as_object
        as_object, as_string = ("".join(texts[shapes[0], kind].split()) for kind in (dict, str))

        def write(call: Json) -> Json:
            if len(shapes) == 1 and ("function" in call) != (shapes[0] is rewrites.nested):
                call = shapes[0](call)
            if not as_object:
                return rewrites.arguments_as_string(call)
            # A string that is printed as it stands keeps the very characters that the model wrote.
            return call if as_string == as_object else rewrites.arguments_as_object(call)

        return write

    def _needs_result_names(self) -> bool:
        """Whether a result with only its call's id comes out otherwise than one with the name as well."""
        *before, named = self._around(self._say("tool", marker(0)))
        bare = {key: value for key, value in named.items() if key != "name"}
        return self._text([*before, bare]) != self._text([*before, named])

    # Tools

    def _tool_writer(self, tools: list[Json]) -> Callable[[Json], Json]:
        shapes = {_tool_shape(tool) for tool in tools}
        writers = {shape: self._best_tool_form(*shape) for shape in shapes}
        return lambda tool: writers[_tool_shape(tool)](tool)

    def _best_tool_form(self, is_nested: bool, schema_key: str) -> Callable[[Json], Json]:
        """The one that shows most of a tool, and the given one among equals."""
        properties = {marker(2): {"type": "string", "description": "text"}}
        schema = {"type": "object", "properties": properties, "required": [*properties]}
        function = {"name": marker(0), "description": marker(1), schema_key: schema}
        tool = {"type": "function", "function": function} if is_nested else function
        question = [self._say("user", "question")]
        forms: list[Callable[[Json], Json]] = [dict, rewrites.nested, rewrites.flat]
        return max(forms, key=lambda form: len(count_markers(self._text(question, [form(tool)]))))


def _call(arguments: Any) -> Json:
    return {"id": _ID, "type": "function", "function": {"name": marker(2), "arguments": arguments}}


def _tool_shape(tool: Json) -> tuple[bool, str]:
    return "function" in tool, next((key for key in SCHEMA_KEYS if key in function_of(tool)), "parameters")


def _shows(text: str, numbers: Iterable[int]) -> bool:
    counts = count_markers(text)
    return all(counts[number] for number in numbers) and not prints_data(text)
