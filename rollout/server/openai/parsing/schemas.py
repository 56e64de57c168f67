"""What a tool's JSON schema says about its arguments, for formats that do not write them as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
_STEP = 16  # characters that take about as long to write as a keyword takes to follow
_MAX_STEPS = 4096  # references can form cycles, and alternatives can double at each level


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def keywords(schema: Schema) -> set[str]:
    """Those that restrict a value."""
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}


def without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in ("$defs", "definitions", "$id", "$schema")}


def branches(schema: Any, root: Schema, spend: Callable[[int], None] | None = None) -> list[Schema]:
    """The schema's alternatives, without references. Each has one `type` or none, and a `const` became an `enum`.

    `spend` is told of each step's work, in characters.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        schema = pending.pop()
        if schema is False:
            continue
        schema = schema if isinstance(schema, dict) else {}
        alternatives = list(_alternatives(schema, root))
        if spend is not None:
            spend(_STEP * (1 + len(alternatives)) * len(schema))
        if alternatives:
            pending += reversed(alternatives)
        else:
            found.append(schema)
    raise ValueError(f"a schema in tools refers to itself, or has more than {_MAX_STEPS} alternatives for one value")


def _alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    """One step of `branches`. Nothing, if the schema is a branch already."""
    if "$ref" in schema:
        yield _merged(schema, "$ref", resolve(schema["$ref"], root))
    elif union := next((key for key in ("anyOf", "oneOf") if schema.get(key) and isinstance(schema[key], list)), None):
        yield from (_merged(schema, union, each) for each in schema[union] if each is not False)
    elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        yield _merged(schema, "allOf", schema["allOf"][0])
    elif "nullable" in schema:  # how transformers describes an Optional
        yield _merged(schema, "nullable", {})
        if schema["nullable"]:
            yield {"type": "null"}
    elif "const" in schema:
        yield _merged(schema, "const", {"enum": [schema["const"]]})
    elif isinstance(schema.get("type"), list):
        yield from ({**schema, "type": name} for name in schema["type"])


def _merged(schema: Schema, key: str, inner: Any) -> Schema:
    """With `inner` in the place of this key. Where both have a keyword, an `allOf` keeps the other's."""
    outer = {name: value for name, value in schema.items() if name != key}
    inner = inner if isinstance(inner, dict) else {}
    clashes = {name: outer[name] for name in keywords(outer) & inner.keys() if outer[name] != inner[name]}
    return {**outer, **inner, **({"allOf": [clashes, {}]} if clashes else {})}


def resolve(reference: Any, root: Schema) -> Any:
    target: Any = root
    try:
        start, *steps = reference.split("/")
        for step in steps:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (AttributeError, LookupError, TypeError, ValueError):
        start = None
    if start != "#":
        raise ValueError(f"a schema in tools has the $ref {reference!r:.80}, which points to no part of it")
    return target


def types_of(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    names: set[str] = set()
    for branch in branches(schema, root):
        if isinstance(branch.get("enum"), list):
            names.update(map(type_of, branch["enum"]))
        elif isinstance(branch.get("type"), str):
            names.add(branch["type"])
        else:
            return set()
    return names | {"integer"} if "number" in names else names


def only_strings(schema: Any, root: Schema) -> Schema:
    """The alternatives that are strings."""
    kept = []
    for branch in branches(schema, root):
        if branch.get("type") in (None, "string"):
            kept.append({**branch, "type": "string"})
    return {"anyOf": kept}


def properties_of(branch: Schema) -> Schema:
    properties = branch.get("properties")
    return properties if isinstance(properties, dict) else {}


def parameter_schema(parameters: Schema, key: str) -> Schema:
    declared = [
        properties_of(branch).get(key, branch.get("additionalProperties", False))
        for branch in branches(parameters, parameters)
    ]
    return {"anyOf": [schema for schema in declared if schema is not False]}
