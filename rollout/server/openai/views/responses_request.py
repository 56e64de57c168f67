"""A request of OpenAI's Responses API, as one of the chat route."""

from __future__ import annotations

import re
from typing import Any, ClassVar, Literal

from pydantic import Field

from rollout.server.openai.handler import Json
from rollout.server.openai.schema import ChatRequest, StreamOptions
from rollout.server.openai.views.view import Part, ViewRequest, add_to_turn, read_part
from rollout.server.transport import ListOf
from rollout.text.chat.messages import MAX_MESSAGES
from rollout.text.chat.tools import MAX_TOOLS

_Content = str | ListOf[dict[str, Any]]

_OUR_ID = re.compile(r"(?:msg|rs|fc)_([0-9a-f]{32})_\d+")


class _Item(Part):
    harmless = (*Part.harmless, "id", "status", "phase", "parsed_arguments", "annotations", "logprobs")
    neutral: ClassVar[dict[str, Any]] = {"caller": {"type": "direct"}}


class _Text(_Item):
    text: str


class _Image(Part):
    image_url: str
    detail: str | None = None


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Reasoning(_Item):
    harmless = (*_Item.harmless, "summary", "encrypted_content")  # which only another server can have written

    content: ListOf[dict[str, Any]] | None = None


class _Call(_Item):
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    call_id: str
    output: _Content
    name: str | None = None


class _Function(Part):
    neutral: ClassVar[dict[str, Any]] = {"defer_loading": False, "allowed_callers": ["direct"]}

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: ListOf[dict[str, Any]]


class _ReasoningOptions(Part):
    neutral: ClassVar[dict[str, Any]] = {"summary": "auto", "context": "auto", "mode": "standard"}

    effort: str | None = None


class _TextOptions(Part):
    neutral: ClassVar[dict[str, Any]] = {"verbosity": "medium"}

    format: dict[str, Any] | None = None


_TEXTS: dict[str, type[Part]] = {"input_text": _Text, "output_text": _Text}
_ITEMS: dict[str, type[Part]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _CallOutput,
}


class ResponsesRequest(ViewRequest):
    neutral: ClassVar[dict[str, Any]] = {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: str | ListOf[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: ListOf[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _ReasoningOptions | None = None
    text: _TextOptions | None = None
    include: ListOf[str] | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    stream_options: StreamOptions | None = None

    def as_chat(self) -> ChatRequest:
        for name in ("store", "previous_response_id", "conversation"):
            if getattr(self, name, None):
                raise ValueError(
                    f"{name} is not supported, since no response is stored: send the whole input each time"
                )
        # That one is for sending the reasoning back, and its text is there in the clear.
        for name in {*(self.include or ())} - {"reasoning.encrypted_content"}:
            raise ValueError(f"include: {name!r:.80} is not supported")
        tools = [_function(f"tools.{index}", tool) for index, tool in enumerate(self.tools or ())]
        return self.chat_request(
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=tools or None,
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            response_format=self._response_format(),
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if len(items) > MAX_MESSAGES:
            raise ValueError(f"input has {len(items)} items, and the limit is {MAX_MESSAGES}")
        for index, given in enumerate(items):
            place = f"input.{index}"
            if index and _are_two_turns(items[index - 1], given):
                messages.append({"role": "assistant", "content": ""})
            match item := read_part(place, given, _ITEMS, "message"):
                case _Message(role="assistant"):
                    add_to_turn(messages, "content", _text(f"{place}.content", item.content, _TEXTS))
                case _Message():
                    messages.append({"role": item.role, "content": _content(f"{place}.content", item.content)})
                case _Reasoning():
                    text = _text(f"{place}.content", item.content or [], {"reasoning_text": _Text})
                    add_to_turn(messages, "reasoning_content", text)
                case _Call():
                    function = {"name": item.name, "arguments": item.arguments}
                    add_to_turn(
                        messages, "tool_calls", [{"id": item.call_id, "type": "function", "function": function}]
                    )
                case _CallOutput():
                    content = _content(f"{place}.output", item.output)
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        return messages

    def _tool_choice(self) -> Any:
        if not isinstance(self.tool_choice, dict):
            return self.tool_choice
        choice = read_part("tool_choice", self.tool_choice, {"function": _Function, "allowed_tools": _AllowedTools})
        if isinstance(choice, _Function):
            return _function("tool_choice", self.tool_choice)
        tools = [_function("tool_choice.tools", tool) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}

    def _response_format(self) -> Json | None:
        given = None if self.text is None else self.text.format
        if given is None or given.get("type") != "json_schema":
            return given
        return {"type": "json_schema", "json_schema": given}


def _are_two_turns(first: Json, second: Json) -> bool:
    """Of the model, with no input between them. One response may have several items, but not two messages in a row."""
    before, after = (_OUR_ID.fullmatch(str(item.get("id"))) for item in (first, second))
    return before[1] != after[1] if before and after else first.get("role") == second.get("role") == "assistant"


def _function(place: str, tool: Json) -> Json:
    function = read_part(place, tool, {"function": _Function})
    return {"type": "function", "function": function.model_dump(include={*_Function.model_fields}, exclude_none=True)}


def _text(place: str, content: str | list[Json], kinds: dict[str, type[Part]]) -> str:
    return content if isinstance(content, str) else "".join(read_part(place, part, kinds).text for part in content)


def _content(place: str, content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts = [read_part(place, part, {**_TEXTS, "input_image": _Image}) for part in content]
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _Text)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in parts
    ] or ""
