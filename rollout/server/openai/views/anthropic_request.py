"""A request of Anthropic's Messages API, as one of the chat route."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field

from rollout.server.openai.effort import with_thinking
from rollout.server.openai.handler import Json
from rollout.server.openai.parsing.dialect import dialect_of
from rollout.server.openai.schema import ChatRequest
from rollout.server.openai.views.view import Part, ViewRequest, add_to_turn, read_part
from rollout.server.service import Service, check_template_options
from rollout.server.transport import ListOf
from rollout.text.chat.messages import MAX_MESSAGES
from rollout.text.chat.tools import MAX_TOOLS

_Content = str | ListOf[dict[str, Any]]


class _Text(Part):
    text: str


class _Image(Part):
    source: dict[str, Any]


class _Base64(Part):
    media_type: str
    data: str


class _Url(Part):
    url: str


class _Thinking(Part):
    thinking: str
    signature: str | None = None


class _ToolUse(Part):
    neutral: ClassVar[dict[str, Any]] = {"caller": {"type": "direct"}}

    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Part):
    tool_use_id: str
    content: _Content | None = None
    is_error: bool | None = None


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: _Content


class _Tool(Part):
    harmless = (*Part.harmless, "eager_input_streaming")
    neutral: ClassVar[dict[str, Any]] = {"defer_loading": False, "allowed_callers": ["direct"]}

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(Part):
    neutral: ClassVar[dict[str, Any]] = {"display": "summarized"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class _Schema(Part):
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputOptions(Part):
    effort: str | None = None
    format: dict[str, Any] | None = None


_MEDIA: dict[str, type[Part]] = {"text": _Text, "image": _Image}
_BLOCKS: dict[str, dict[str, type[Part]]] = {
    "system": {"text": _Text},
    "user": {**_MEDIA, "tool_result": _ToolResult},
    "assistant": {"text": _Text, "thinking": _Thinking, "tool_use": _ToolUse},
}


class CountRequest(ViewRequest):
    neutral: ClassVar[dict[str, Any]] = {"speed": "standard"}

    messages: ListOf[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=0)
    system: _Content | None = None
    stop_sequences: ListOf[str] | None = None
    tools: ListOf[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions | None = None
    cache_control: dict[str, Any] | None = None  # every prefix is cached anyway

    def as_chat(self, service: Service) -> ChatRequest:
        if self.stop and self.stop_sequences:
            raise ValueError("stop and stop_sequences are the same option; give one")
        messages: list[Json] = []
        if self.system:
            _add_message(messages, "system", "system", self.system)
        for index, message in enumerate(self.messages):
            _add_message(messages, f"messages.{index}.content", message.role, message.content)
        tools = [_function(f"tools.{index}", tool) for index, tool in enumerate(self.tools or ())]
        return self.chat_request(
            messages=messages,
            continue_final_message=self._continues(messages),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences or None,
            tools=tools or None,
            chat_template_kwargs=self._template_options(service),
            **self._tool_choice(),
            **self._output(),
        )

    @staticmethod
    def _continues(messages: list[Json]) -> bool | None:
        """A last message of the assistant is the start of the reply. An empty one is what a queued abort leaves."""
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        return bool(messages and messages[-1]["role"] == "assistant") or None

    def _template_options(self, service: Service) -> Json | None:
        thinking, tokenizer, settings = self.thinking, service.engine.tokenizer, service.settings
        if thinking is None or tokenizer is None:
            return None
        if thinking.budget_tokens is not None and thinking.budget_tokens < (self.max_tokens or 0):
            raise ValueError(
                "thinking.budget_tokens is not supported below max_tokens, since only the whole reply can be limited; "
                "use the type 'adaptive'"
            )
        check_template_options(self.chat_template_kwargs)
        dialect = dialect_of(tokenizer, settings.tool_call_parser, settings.reasoning_parser)
        return with_thinking(dialect, self.chat_template_kwargs or {}, thinking.type != "disabled")

    def _tool_choice(self) -> Json:
        choice = self.tool_choice
        if choice is None:
            return {}
        if (choice.type == "tool") != (choice.name is not None):
            raise ValueError("tool_choice has a name if its type is 'tool', and only then")
        named = {"type": "function", "function": {"name": choice.name}}
        mode = {"any": "required", "tool": named}.get(choice.type, choice.type)
        return {"tool_choice": mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}

    def _output(self) -> Json:
        options = self.output_config or _OutputOptions()
        fields: Json = {"reasoning_effort": options.effort}
        if options.format is not None:
            schema = read_part("output_config.format", options.format, {"json_schema": _Schema}).schema_
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        return fields


class MessagesRequest(CountRequest):
    max_tokens: int = Field(ge=0)


def _add_message(messages: list[Json], place: str, role: str, content: str | list[Json]) -> None:
    parts: list[Json] = []
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for index, given in enumerate(blocks or [{"type": "text", "text": ""}]):
        match block := read_part(f"{place}.{index}", given, _BLOCKS[role]):
            case _Text() if role == "assistant":
                add_to_turn(messages, "content", block.text)
            case _Thinking():
                add_to_turn(messages, "reasoning_content", block.thinking)
            case _ToolUse():
                function = {"name": block.name, "arguments": block.input}
                add_to_turn(messages, "tool_calls", [{"id": block.id, "type": "function", "function": function}])
            case _ToolResult():
                result = _result(f"{place}.{index}.content", block)
                messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": result})
            case _:
                parts.append(_part(f"{place}.{index}", block))
    if parts:
        messages.append({"role": role, "content": parts})


def _result(place: str, block: _ToolResult) -> str | list[Json]:
    """Chat templates have no flag for a failure, so the text says it."""
    content, failure = block.content or "", "Error: " if block.is_error else ""
    if isinstance(content, str):
        return failure + content
    parts = [_part(place, read_part(place, given, _MEDIA)) for given in content]
    return [{"type": "text", "text": failure.strip()}, *parts] if failure else parts


def _part(place: str, block: _Text | _Image) -> Json:
    if isinstance(block, _Text):
        return {"type": "text", "text": block.text}
    source = read_part(f"{place}.source", block.source, {"base64": _Base64, "url": _Url})
    url = source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _function(place: str, given: Json) -> Json:
    tool = read_part(place, given, {"custom": _Tool}, "custom")
    fields = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {"name": tool.name, **{k: v for k, v in fields.items() if v is not None}}}
