"""Tools as plain JSON schemas. Whether one is flat or lies under "function" is left as it was given."""

from __future__ import annotations

import inspect
import reprlib
from typing import Any

from rollout.text.plain import Copier, from_json, items, unpadded, without_none

Json = dict[str, Any]

MAX_TOOLS = 4096
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # as OpenAI, Anthropic and MCP name it
_LITERALS = ("default", "const", "enum", "examples")  # the keywords of a schema under which a null means something


def function_of(entry: Json) -> Json:
    """Of a tool or a call, be it nested or flat."""
    function: Json = entry.get("function", entry)
    return function


def read_entry(given: Any) -> Json | None:
    """A tool or a call without its nulls. None unless it holds a function with a name."""
    entry = without_none(given) if isinstance(given, dict) else {}
    if isinstance(entry.get("function"), dict):
        entry["function"] = without_none(entry["function"])
    function = function_of(entry)
    name = function.get("name") if isinstance(function, dict) else None
    return entry if name and isinstance(name, str) else None


def read_tools(given: Any) -> list[Json] | None:
    """None if there are none, since templates take an empty list for tools."""
    copier = Copier("the tools")
    tools = [_read_tool(index, tool, copier) for index, tool in enumerate(items("tools", given, MAX_TOOLS))]
    if any(_is_padded(function_of(tool).get(key)) for tool in tools for key in SCHEMA_KEYS):
        tools = unpadded(tools, from_pandas=hasattr(given, "dtype"))
    return tools or None


def _read_tool(index: int, given: Any, copier: Copier) -> Json:
    if inspect.isfunction(given) or inspect.ismethod(given):
        given = _schema_of(given)
    tool = copier.copy(from_json(f"tool {index}", given))
    if isinstance(tool, list):
        raise ValueError(f"tool {index} is a list, but all prompts of a call share one list of tools")
    tool = read_entry(tool)
    if tool is None:
        raise ValueError(f"tool {index} must be a function, or a function's schema with a name: {reprlib.repr(given)}")
    function = function_of(tool)
    for key in SCHEMA_KEYS:
        if isinstance(function.get(key), str):
            function[key] = copier.copy(from_json(f"{key!r} of tool {index}", function[key])) or {}
    return tool


def _schema_of(function: Any) -> Json:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has exceptions of its own for docstrings and type hints
        raise ValueError(f"the tool {function.__name__} cannot be described: {error}") from error


def _is_padded(schema: Any) -> bool:
    if isinstance(schema, dict):
        return any(value is None or _is_padded(value) for key, value in schema.items() if key not in _LITERALS)
    return isinstance(schema, list) and any(map(_is_padded, schema))
