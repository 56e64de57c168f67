"""Grammars for arguments that fit a tool's schema, in formats that do not write them as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout.server.openai.parsing.lark import ANY, Lark, either, quoted
from rollout.server.openai.parsing.schemas import Schema, branches, keywords, properties_of, type_of, types_of
from rollout.server.openai.parsing.values import GEMMA_BARE, GEMMA_QUOTE

ANY_KEY = r"/[A-Za-z0-9_.$@\-]+/"

_SCALARS = {
    "null": '"null"',
    "boolean": '("true" | "false")',
    "integer": "/-?(0|[1-9][0-9]{0,17})/",
    "number": r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?/",
}
# A keyword of another type's says nothing about a value.
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}
_MAX_ITEMS = 1024  # a grammar spells out each repetition
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Signature:
    """What a grammar allows as calls of one function."""

    name: str
    parameters: Schema
    strict: bool  # whether a keyword that cannot be enforced is an error

    def enforces(self, branch: Schema, *known: str) -> None:
        kind = "number" if branch.get("type") == "integer" else branch.get("type")
        idle = [names for other, names in _KEYWORDS.items() if kind is not None and other != kind]
        if self.strict and (others := keywords(branch).difference({"type"}, known, *idle)):
            self.refuse(min(others))

    def refuse(self, what: str) -> None:
        raise ValueError(f"{what:.80} in the schema of {self.name!r:.80} cannot be enforced in this model's tool calls")

    def as_json(self, lark: Lark) -> str:
        return lark.json({"type": "object", **self.parameters}, strict=self.strict)


def _members(signature: Signature, branch: Schema) -> list[tuple[str, Any, bool]]:
    """Of an object: each key, its schema, and whether it is required."""
    signature.enforces(branch, "properties", "required", "additionalProperties")
    listed = branch.get("required")
    required = dict.fromkeys(map(str, listed if isinstance(listed, list) else []))
    properties = dict(properties_of(branch))
    for key in required:
        properties.setdefault(key, branch.get("additionalProperties", True))
    return [(key, schema, key in required) for key, schema in properties.items() if schema is not False]


def _count(branch: Schema, least: str, most: str) -> tuple[int, int | None]:
    low, high = branch.get(least, 0), branch.get(most)
    if type(low) is not int or not (high is None or type(high) is int):
        raise ValueError(f"{least} and {most} in a schema of tools must be integers")
    return low, high


def _string(signature: Signature, branch: Schema) -> str:
    signature.enforces(branch, "minLength", "maxLength")
    low, high = _count(branch, "minLength", "maxLength")
    return ANY if (low, high) == (0, None) else rf"/(.|\n){{{low},{'' if high is None else high}}}/"


def _choices(signature: Signature, branch: Schema) -> list[Any] | None:
    if not isinstance(branch.get("enum"), list):
        return None
    signature.enforces(branch, "enum")
    allowed = types_of({"type": branch.get("type")}, {})
    return [value for value in branch["enum"] if not allowed or type_of(value) in allowed]


def keyed_arguments(lark: Lark, signature: Signature, member: Callable[[str, Any], str]) -> str:
    """A tag for each argument, in the schema's order. `member` takes a terminal for the key, and the value's schema."""
    forms = []
    for branch in branches(signature.parameters, signature.parameters, lark.spend):
        words = []
        for key, schema, required in _members(signature, branch):
            branches(schema, signature.parameters, lark.spend)
            if not key or set(key) & set('<>"\n'):
                signature.refuse(f"the key {key!r}")
            words.append(lark.rule(member(quoted(key), schema)) + ("" if required else "?"))
        others = branch.get("additionalProperties", True)
        if not words and others is not False:
            words.append(f"({member(ANY_KEY, others)})*")
        forms.append(" ".join(words) or '""')
    return either(forms)


def bare_value(lark: Lark, signature: Signature, schema: Any, closer: str, padding: str = "") -> str:
    """A string as it is, or any other value as JSON; then the padding and the closer."""
    root = signature.parameters
    types = types_of(schema, root)
    if types and "string" not in types:
        return f"{lark.json(schema, strict=signature.strict, root=root)} {lark.text(padding + closer)}"
    # One terminal for all the alternatives, because the lexer could not tell a string from JSON as they begin.
    terminals = []
    for branch in branches(schema, root):
        kind = branch.get("type")
        choices = _choices(signature, branch)
        if choices is not None:
            terminals += [quoted(value if isinstance(value, str) else json.dumps(value)) for value in choices]
        elif kind in (None, "string"):
            terminals.append(_string(signature, branch))
        else:
            signature.enforces(branch)
            terminals.append(_SCALARS.get(str(kind), ANY))
    if not terminals:
        signature.refuse("a value without any choice")
    if ANY in terminals:
        return lark.upto(closer)
    return lark.upto(closer, f"{either(terminals)} {quoted(padding)}")


class GemmaArguments:
    """Gemma's templates sort an object's keys, so that is the order which the model has learnt."""

    def __init__(self, lark: Lark, signature: Signature) -> None:
        self._lark, self._signature = lark, signature
        self._rules: dict[str, str] = {}

    def rule(self) -> str:
        return self._value({"type": "object", **self._signature.parameters}, 0)

    def _value(self, schema: Any, depth: int) -> str:
        key = json.dumps(schema)
        self._lark.spend(len(key))
        if key not in self._rules:
            if depth > _MAX_DEPTH:
                raise ValueError(f"a schema in tools is nested more than {_MAX_DEPTH} deep")
            name = self._rules[key] = self._lark.reserve()
            found = branches(schema, self._signature.parameters, self._lark.spend)
            forms = [form for branch in found for form in self._forms(branch, depth)]
            if not forms:
                self._signature.refuse("a value without any choice")
            self._lark.define(name, " | ".join(forms))
        return self._rules[key]

    def _forms(self, branch: Schema, depth: int) -> list[str]:
        lark = self._lark
        signature = self._signature
        kind = branch.get("type")
        choices = _choices(signature, branch)
        if choices is not None:
            return [*map(self._constant, choices)]
        if kind is None:
            kinds = ("string", "number", "boolean", "null", "array", "object")
            return [form for name in kinds for form in self._forms({**branch, "type": name}, depth)]
        if kind == "string":
            return [f"{lark.text(GEMMA_QUOTE)} {lark.upto(GEMMA_QUOTE, _string(signature, branch))}"]
        if kind == "array":
            return [f'"[" {self._items(branch, depth + 1)} "]"']
        if kind == "object":
            return [f'"{{" {self._object(branch, depth + 1)} "}}"']
        return [lark.json(branch, strict=signature.strict, root=signature.parameters)]

    def _items(self, branch: Schema, depth: int) -> str:
        self._signature.enforces(branch, "items", "minItems", "maxItems")
        low, high = _count(branch, "minItems", "maxItems")
        if low > _MAX_ITEMS:
            self._signature.refuse(f"a minItems above {_MAX_ITEMS}")
        if high == 0:
            return '""'
        item = self._value(branch.get("items", True), depth)
        more = f"{{{max(low - 1, 0)},{'' if high is None else min(high, _MAX_ITEMS) - 1}}}"
        items = item if high == 1 else f'{item} ("," {item}){more}'
        return items if low else f"({items})?"

    def _object(self, branch: Schema, depth: int) -> str:
        members = sorted(_members(self._signature, branch), key=lambda member: member[0].lower())
        others = branch.get("additionalProperties", True)
        if not members and others is not False:
            pair = f'{ANY_KEY} ":" {self._value(others, depth)}'
            return f'({pair} ("," {pair})*)?'
        # From the last member back: those from here on when none has been written yet, and when one has.
        first = later = '""'
        for key, schema, required in reversed(members):
            pair = f"{self._key(key)} {self._value(schema, depth)} {later}"
            first = self._lark.rule(pair if required else f"{pair} | {first}")
            later = self._lark.rule(f'"," {pair}' if required else f'"," {pair} | {later}')
        return first

    def _key(self, key: str) -> str:
        is_bare = GEMMA_BARE.fullmatch(key) and key == key.lstrip()
        return self._lark.text(f"{key}:" if is_bare else f"{GEMMA_QUOTE}{key}{GEMMA_QUOTE}:")

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._lark.text(GEMMA_QUOTE)} {self._lark.upto(GEMMA_QUOTE, quoted(value))}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return self._lark.json({"const": value}, strict=True)
