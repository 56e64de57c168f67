"""The arguments of a call, from the ways in which models write values."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import pydantic_core

from rollout.server.openai.parsing.cursor import Cursor, MalformedError, Parser
from rollout.server.openai.parsing.schemas import Schema, branches, parameter_schema, type_of, types_of

GEMMA_QUOTE = '<|"|>'
GEMMA_BARE = re.compile(r"[^:,{}\[\]<]*")  # a key, a number or a constant

_BETWEEN_STRINGS = re.compile(r"[\s,:0-9+\-.Eaeflnrstu]*")
_IN_STRING = re.compile(r'[^"\\\n]*')
_MAX_DEPTH = 100


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def make_call(name: Any, arguments: Any) -> Call:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    try:
        return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except ValueError:  # 1e999 is read as an infinity
        raise MalformedError from None


def call_from_object(call: Any) -> Call:
    """From a name and an object of arguments, with nothing else that would be lost."""
    if not isinstance(call, dict):
        raise MalformedError
    key = "arguments" if "arguments" in call else "parameters"
    if not call.keys() <= {"name", key, "id", "type"} or call.get("type", "function") != "function":
        raise MalformedError
    arguments = {} if call.get(key) is None else call[key]
    return make_call(call.get("name"), parse_json(arguments) if isinstance(arguments, str) else arguments)


def parse_json(text: str) -> Any:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        raise MalformedError from None


def read_json(cursor: Cursor) -> Parser[Any]:
    """An object or an array. It ends at its last bracket, whatever markers its strings hold."""
    yield from cursor.space()
    mark, depth = cursor.mark(), 1
    yield from cursor.expect("{", "[")
    while depth:
        yield from cursor.span(_BETWEEN_STRINGS)
        sign = yield from cursor.expect('"', "{", "}", "[", "]")
        if sign == '"':
            yield from _skip_string(cursor)
        else:
            depth += 1 if sign in "{[" else -1
    return parse_json(cursor.since(mark))


def _skip_string(cursor: Cursor) -> Parser[None]:
    sign = None
    while sign != '"':
        yield from cursor.span(_IN_STRING)
        sign = yield from cursor.expect('"', '\\"', "\\\\", "\\")


def parse_literal(text: str) -> Any:
    """JSON, or Python's spelling of it, which is what a template prints without `tojson`."""
    text = text.strip()
    # Python would also read "12,5" as a pair, and "0x10" as a number.
    like_python = text.startswith(("[", "{")) or text in ("True", "False", "None")
    for parse in (json.loads, ast.literal_eval) if like_python else (json.loads,):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse_json(json.dumps(parse(text)))  # neither an infinity nor half a character passes
    raise MalformedError


def typed(text: str, parameters: Schema, key: str) -> Any:
    """A value that was written without quotes, so that only the tool's schema tells 12 from "12"."""
    try:
        schema = parameter_schema(parameters, key)
        types = types_of(schema, parameters)
        choices = [branch.get("enum") for branch in branches(schema, parameters)]
    except ValueError:  # a schema that nothing enforces need not be sound
        types, choices = set(), []
    if types == {"string"} or any(text in each for each in choices if isinstance(each, list)):
        return text
    try:
        value = parse_literal(text)
    except MalformedError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        value = int(value)
    is_text = isinstance(value, str) or ("string" in types and type_of(value) not in types)
    return text if is_text else value


def read_gemma_value(cursor: Cursor, depth: int = 0) -> Parser[Any]:
    """Like JSON, but keys are bare, and strings stand between two quote tokens with nothing escaped."""
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from cursor.space()
    sign = yield from cursor.accept(GEMMA_QUOTE, "{", "[")
    if sign is None:
        return parse_literal((yield from cursor.span(GEMMA_BARE)))
    if sign == GEMMA_QUOTE:
        return (yield from _gemma_string(cursor))
    closer = "}" if sign == "{" else "]"
    keys, values = [], []
    yield from cursor.space()
    ended = yield from cursor.accept(closer)
    while ended != closer:
        if sign == "{":
            keys.append((yield from _gemma_key(cursor)))
        values.append((yield from read_gemma_value(cursor, depth + 1)))
        yield from cursor.space()
        ended = yield from cursor.expect(",", closer)
    if len(set(keys)) < len(keys):
        raise MalformedError
    return dict(zip(keys, values, strict=True)) if sign == "{" else values


def _gemma_string(cursor: Cursor) -> Parser[str]:
    text = yield from cursor.until(GEMMA_QUOTE)
    yield from cursor.expect(GEMMA_QUOTE)
    return text


def _gemma_key(cursor: Cursor) -> Parser[str]:
    yield from cursor.space()
    if (yield from cursor.accept(GEMMA_QUOTE)):
        key = yield from _gemma_string(cursor)
    else:
        key = yield from cursor.span(GEMMA_BARE)
    yield from cursor.expect(":")
    return key
