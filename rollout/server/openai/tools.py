"""Tool calls in the format of Qwen and Hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>."""

from __future__ import annotations

import json
import uuid
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic import BaseModel

from rollout.sampling.grammar import JSON_STYLE
from rollout.server.openai.exchange import Json
from rollout.server.openai.schema import ChatRequest, Function, Tool
from rollout.text.pieces import special_ids

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class _Offer(BaseModel):
    """Gives a fault its place in the request."""

    tools: list[Tool]


def special_tags(tokenizer: Any) -> dict[str, int]:
    """The ids of the tags that are special tokens, which decoding skips and no text in a grammar matches."""
    ids = {tag: tokenizer.convert_tokens_to_ids(tag) for tag in (_OPEN, _CLOSE)}
    special = special_ids(tokenizer)
    # An unknown tag gets the id of <unk>, which is special too.
    return {tag: token for tag, token in ids.items() if token in special and token != tokenizer.unk_token_id}


def offered_functions(body: ChatRequest) -> list[Function]:
    """Those that the model may call."""
    functions = [tool.function for tool in _Offer.model_validate({"tools": body.tools or []}).tools]
    if isinstance(choice := body.tool_choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise ValueError(f"tool_choice names {choice.function.name!r:.80}, which is not among the tools")
    if choice == "required" and not functions:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return [] if choice == "none" else functions


def call_grammar(body: ChatRequest, functions: list[Function], sampling: Json, tags: dict[str, int]) -> str | None:
    """A Lark grammar that keeps the request's promises about calls, if it makes any."""
    forced, answer = body.tool_choice not in (None, "auto"), sampling.get("json_schema")
    single = body.parallel_tool_calls is False or isinstance(body.tool_choice, Tool)
    if not (forced or single or answer is not None or any(function.strict for function in functions)):
        return None
    if "regex" in sampling or "ebnf" in sampling:
        raise ValueError("regex and ebnf cannot be combined with tool calls that are forced, strict or single")
    opening, closing = (f"<[{tags[tag]}]>" if tag in tags else f'"{tag}"' for tag in (_OPEN, _CLOSE))

    def call(function: Function) -> str:
        schema: Json = {}
        if forced or function.strict:
            schema = {"additionalProperties": False} if function.parameters is None else function.parameters
        head = json.dumps(f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": ')
        # Only `strict` promises the whole schema, so only then is a keyword that cannot be enforced an error.
        return f'{head} {_json({"type": "object", **schema}, lenient=not function.strict)} "}}\\n" {closing}'

    rules = {"call": " | ".join(map(call, functions))}
    calls = f"{opening} call" + ("" if single else f' ("\\n" {opening} call)*')
    if forced:
        start = calls
    elif answer is not None:
        start = f"{calls} | {_json(_parsed(answer) if isinstance(answer, str) else answer)}"
    else:  # free text, in which an opening tag commits the model to a call, however it is spelt
        opened = f"(spelt | TEXT? {opening})" if _OPEN in tags else "spelt"
        start = f"TEXT? | {opened} call" if single else f"({opened} call)* TEXT?"
        rules.update({"spelt[lazy]": f'TEXT "{_OPEN}"', "TEXT": "/(.|\\n)*/"})
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items())


def _json(schema: Any, lenient: bool = False) -> str:
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object")
    return "%json " + json.dumps({"x-guidance": {**JSON_STYLE, "lenient": lenient}, **schema})


def _parsed(text: str) -> Any:
    """None if it is not JSON."""
    with suppress(ValueError):
        return pydantic_core.from_json(text, allow_inf_nan=False)
    return None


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
        function = _function(call)
        return end if function else inside, function
    if not last:
        return None
    # Agents make the closing tag a stop string, which is trimmed from the text.
    function = _function(_parsed(text[inside:]))
    return len(text) if function else inside, function


def _function(call: Any) -> Json | None:
    """None unless it is a name and an object of arguments, with nothing else that would be lost."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    key = "arguments" if "arguments" in call else "parameters"
    arguments = {} if call.get(key) is None else call[key]
    arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
    if isinstance(arguments, dict) and call.keys() <= {"name", key}:
        with suppress(ValueError):  # 1e999 is read as an infinity
            return {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    return None
