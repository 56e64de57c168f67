"""What a chat request says about tools: which the model may call, and what it promises about the calls."""

from __future__ import annotations

import json
from typing import Any

import pydantic_core
from pydantic import BaseModel

from rollout.server.openai.parsing.arguments import Signature
from rollout.server.openai.parsing.calls import DeepSeekV31
from rollout.server.openai.parsing.grammar import Constraints
from rollout.server.openai.schema import AllowedToolsChoice, ChatRequest, Function, NamedChoice, Tool
from rollout.text.chat.rewrites import nested
from rollout.text.chat.tools import Json, read_tools


class _Offer(BaseModel):
    """Gives a fault its place in the request."""

    tools: list[Tool]


def offered_functions(body: ChatRequest) -> dict[str, Function]:
    """Those that the model is told of. As in SGLang, there are none if it may not call them."""
    tools = [{**tool, **nested(tool), "type": tool.get("type", "function")} for tool in read_tools(body.tools) or []]
    functions: dict[str, Function] = {}
    for tool in _Offer.model_validate({"tools": tools}).tools:
        function = tool.function.model_copy(update={"strict": tool.function.strict or tool.strict})
        if functions.setdefault(function.name, function) != function:
            raise ValueError(f"tools has two different functions named {function.name!r:.80}")
    return {} if body.tool_choice == "none" else functions


def constraints_of(body: ChatRequest, functions: dict[str, Function], json_schema: Any) -> Constraints | None:
    """None if the model may say anything."""
    choice, names = body.tool_choice, list(functions)
    forced, single = choice == "required", body.parallel_tool_calls is False
    if isinstance(choice, NamedChoice):
        names = [choice.function.name]
        forced = single = True
    elif isinstance(choice, AllowedToolsChoice):
        names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
        forced = choice.allowed_tools.mode == "required"
    for name in names:
        if name not in functions:
            raise ValueError(f"tool_choice names {name!r:.80}, which is not among the tools")
    if forced and not names:
        raise ValueError("tool_choice is 'required', but there are no tools")
    limited = single or isinstance(choice, AllowedToolsChoice) or any(functions[name].strict for name in names)
    if not (forced or json_schema is not None or (names and limited)):
        return None
    signatures = [_signature(functions[name], forced) for name in names]
    return Constraints(signatures, forced, single, None if json_schema is None else _as_object(json_schema))


def _signature(function: Function, forced: bool) -> Signature:
    """Only `strict` promises the whole schema, so only then is a keyword that cannot be enforced an error."""
    parameters: Json = {}
    if forced or function.strict:
        parameters = {"additionalProperties": False} if function.parameters is None else function.parameters
    return Signature(function.name, parameters, bool(function.strict))


def _as_object(schema: Any) -> Json:
    try:
        schema = pydantic_core.from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    except ValueError as error:
        raise ValueError(f"json_schema must be a JSON object: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object")
    return schema


def with_tools_in_system_message(messages: list[Json], tools: list[Json], calls: DeepSeekV31) -> list[Json]:
    """DeepSeek's templates before V4 render calls, but leave it to the system message to describe the tools."""
    call = f"{calls.opener}{calls.call_opener}{calls.layout}{calls.call_closer}{calls.closer}"
    lines = [
        "## Tools",
        *(json.dumps(nested(tool)["function"], ensure_ascii=False) for tool in tools),
        f"To call one, write its name for NAME and a JSON object that fits its parameters for ARGUMENTS:\n{call}",
    ]
    place = next((index for index, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)
    return [*messages[:place], {"role": "system", "content": "\n\n".join(lines)}, *messages[place:]]
