"""Calls in a format that we do not know, where the tokenizer has a `response_template` that describes it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollout.server.openai.parsing.cursor import MalformedError
from rollout.server.openai.parsing.reply import Delta, ParseOptions, TagParser
from rollout.server.openai.parsing.values import call_from_object


def describes_calls(tokenizer: Any) -> bool:
    """Older releases of transformers have no such templates, or cannot type arguments by their schema."""
    template = getattr(tokenizer, "response_template", None)
    if not isinstance(template, Mapping) or "tool_calls" not in template.get("fields", {}):
        return False
    return {"prefix", "tools"} <= inspect.signature(tokenizer.parse_response).parameters.keys()


class TemplatedParser:
    """transformers reads the text that follows the reasoning. It may reject it, so a stream holds it until the end."""

    def __init__(self, options: ParseOptions, tokenizer: Any) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._inner = TagParser(replace(options, separate=True))
        self._whole: list[str] = []
        self._content: list[str] = []
        self.cut_midway = False

    def read(self, text: str, *, last: bool = True, cut: bool = False) -> Delta:
        thought, content, _ = self._inner.read(text, last=last, cut=cut)
        self._whole.append(text)
        self._content.append(content)
        separate = self._options.separate
        if not last:
            return Delta(thought if separate else "", "", [])
        content = "".join(self._content)
        self.cut_midway = cut and bool(content.strip())  # any of it may be the start of a call
        parsed = Delta("", content, []) if cut else self._parse(content)
        if separate:
            return parsed._replace(reasoning=thought + parsed.reasoning)
        kept = "".join(self._whole).removesuffix(content)
        return Delta("", kept + parsed.reasoning + parsed.content, parsed.calls)

    def _parse(self, text: str) -> Delta:
        functions = self._options.functions.items()
        tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in functions]
        try:
            message = self._tokenizer.parse_response(text, prefix="", tools=tools)
            calls = [call_from_object(call.get("function", call)) for call in message.get("tool_calls") or []]
        except (MalformedError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Delta("", text, [])
        if not calls and (message.get("content") or "").strip() in ("", text.strip()):
            return Delta("", text, [])
        thought = message.get("reasoning_content") or message.get("thinking") or ""
        return Delta(thought, message.get("content") or "", calls)
