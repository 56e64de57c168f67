"""Plain Python values from those of pydantic, NumPy, pandas and Arrow, none of which is imported."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from rollout import checks
from rollout.errors import ContextLengthError

MAX_DEPTH = 64
MAX_VALUES = 1_000_000  # in one chat, or in one list of tools
MAX_CHARACTERS = 1 << 26


def is_null(value: Any) -> bool:
    """pandas fills its gaps with NaN or NA."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_record(value: Any) -> bool:
    if isinstance(value, Mapping):
        return True
    return not isinstance(value, type) and (hasattr(value, "model_dump") or dataclasses.is_dataclass(value))


def fields(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    dumped: Mapping[Any, Any] = record.model_dump(by_alias=True)
    return dumped


def from_json(what: str, value: Any) -> Any:
    """Tables keep what has no fixed shape as JSON text. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"{what} has more than {MAX_CHARACTERS} characters")
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is a string, but not one of JSON: {reprlib.repr(value)}") from None


def length(listing: Any) -> int:
    try:
        return len(listing)
    except OverflowError:  # a range
        return sys.maxsize


def items(what: str, value: Any, limit: int) -> list[Any]:
    """The entries of a list, an array, a column or a JSON array. A null has none."""
    value = from_json(what, value)
    if is_null(value):
        return []
    if not checks.is_listing(value):
        raise ValueError(f"{what} must be a list, not {reprlib.repr(value)}")
    if length(value) > limit:
        raise ValueError(f"{what} has {length(value)} entries, and the limit is {limit}")
    if hasattr(value, "columns"):  # a DataFrame, which would give the names of its columns
        return list(value.to_dict("records"))
    return list(value)


class Copier:
    """Copies data, and counts it. Lists that share their entries can stand for more than any memory holds."""

    def __init__(self, what: str) -> None:
        self._what, self._values, self._characters = what, 0, 0

    def count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise ValueError(f"there are more than {MAX_VALUES} values in {self._what}")

    def copy(self, value: Any, depth: int = 0) -> Any:
        """Made of JSON's types only."""
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, str):
            self._characters += len(value)
            if self._characters > MAX_CHARACTERS:
                raise ContextLengthError(f"there are more than {MAX_CHARACTERS} characters in {self._what}")
            return str(value)
        if is_null(value):
            return None
        if type(value) in (bool, int, float):
            return value
        if depth >= MAX_DEPTH:
            raise ValueError(f"a value in {self._what} holds itself, or is nested more than {MAX_DEPTH} deep")
        if is_record(value):
            record = fields(value)
            self.count(len(record))
            return {self._key(key): self.copy(item, depth + 1) for key, item in record.items()}
        if checks.is_listing(value):
            self.count(length(value))
            return [self.copy(item, depth + 1) for item in items(self._what, value, MAX_VALUES)]
        if hasattr(value, "isoformat"):  # Arrow reads a JSON string that looks like a date as one
            raise ValueError(f"{value!r} in {self._what} is no value of JSON; give it as the string that it was")
        if hasattr(value, "item") and not isinstance(value, type):
            return self.copy(value.item(), depth + 1)
        raise ValueError(f"{reprlib.repr(value)} in {self._what} is no value of JSON")

    def _key(self, key: Any) -> Any:
        if key is not None and not isinstance(key, str | int | float):
            raise ValueError(f"{reprlib.repr(key)} in {self._what} is no key of JSON")
        return self.copy(key)


def without_nulls(value: Any) -> Any:
    """Arrow gives each struct of a column the keys of all the others, with None."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value
