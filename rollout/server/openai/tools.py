"""Tool calls in the format of Qwen and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from __future__ import annotations

import json
import uuid
from typing import Any

import pydantic_core

from rollout.sampling.grammar import JSON_STYLE
from rollout.server.openai.exchange import Json
from rollout.server.openai.schema import ChatRequest, Function, Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def offered_functions(body: ChatRequest) -> list[Function]:
    """Those that the model may call."""
    functions = [Tool.model_validate(tool).function for tool in body.tools or ()]
    if isinstance(choice := body.tool_choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise ValueError(f"tool_choice names {choice.function.name!r:.80}, which is not among the tools")
    if choice == "required" and not functions:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return [] if choice == "none" else functions


def call_grammar(body: ChatRequest, functions: list[Function], sampling: Json) -> str | None:
    """A Lark grammar that keeps the request's promises about calls, if it makes any."""
    forced, answer = body.tool_choice not in (None, "auto"), sampling.get("json_schema")
    single = body.parallel_tool_calls is False or isinstance(body.tool_choice, Tool)
    if not (forced or single or answer is not None or any(function.strict for function in functions)):
        return None
    if "regex" in sampling or "ebnf" in sampling:
        raise ValueError("regex and ebnf cannot be combined with tool calls that are forced, strict or single")

    def call(function: Function) -> str:
        parameters = function.parameters if forced or function.strict else None
        head = json.dumps(f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": ')
        return f"{head} {_json({'type': 'object', **(parameters or {})})} {json.dumps('}' + chr(10) + _CLOSE)}"

    calls = f'"{_OPEN}" call' + ("" if single else f' ("\\n{_OPEN}" call)*')
    if forced:
        start = calls
    elif answer is not None:
        start = f"{calls} | {_json(json.loads(answer) if isinstance(answer, str) else answer)}"
    else:  # free text, in which an opening tag commits the model to a call
        start = "TEXT? | opened call" if single else "(opened call)* TEXT?"
    text = f'opened[lazy]: TEXT "{_OPEN}"\nTEXT: /(.|\\n)*/'
    return f"start: {start}\ncall: {' | '.join(map(call, functions))}\n{text}"


def _json(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object")
    return "%json " + json.dumps({"x-guidance": JSON_STYLE, **schema})


class CallReader:
    """Splits text, as it arrives, into content and calls. What is not a well-formed call stays content."""

    def __init__(self) -> None:
        self.calls = 0
        self._held = ""
        self._after_call = False

    def read(self, text: str, last: bool) -> tuple[str, list[Json]]:
        content, calls, rest = "", [], self._held + text
        while (start := rest.find(_OPEN)) >= 0 and (found := _first_call(rest, start, last)) is not None:
            end, function = found
            content += self._said(rest[:start].rstrip() if function else rest[:end])
            rest = rest[end:]
            if function:
                name = f"call_{uuid.uuid4().hex[:24]}"
                calls.append({"index": self.calls, "id": name, "type": "function", "function": function})
                self.calls, self._after_call = self.calls + 1, True
        if start < 0:
            start = next(
                at for at in range(max(0, len(rest) - len(_OPEN)), len(rest) + 1) if _OPEN.startswith(rest[at:])
            )
        # White space before a call is the format's, so it waits with what may become one.
        safe = len(rest) if last else len(rest[:start].rstrip())
        self._held = rest[safe:]
        return content + self._said(rest[:safe]), calls

    def _said(self, text: str) -> str:
        if self._after_call and not text.strip():
            return ""
        self._after_call = False
        return text


def _first_call(text: str, start: int, last: bool) -> tuple[int, Json | None] | None:
    """Where the block at `start` ends, and its function if it has one. None while that is still open."""
    inside = end = start + len(_OPEN)
    while (close := text.find(_CLOSE, end)) >= 0:
        end = close + len(_CLOSE)
        try:
            call = pydantic_core.from_json(text[inside:close], allow_inf_nan=False)
        except ValueError as error:
            if "EOF while parsing a string" in str(error):  # the closing tag was part of an argument
                continue
            return inside, None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return inside, None
        arguments = call.get("arguments", call.get("parameters", {}))
        spelt = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return end, {"name": call["name"], "arguments": spelt}
    return (inside, None) if last else None
