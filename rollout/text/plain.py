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

from rollout.common import checks
from rollout.errors import ContextLengthError

MAX_DEPTH = 64
MAX_VALUES = 1_000_000  # in one chat, or in one list of tools
MAX_CHARACTERS = 1 << 26
_OBJECTS = ("O", "U", "T")  # NumPy's kinds of objects and strings


def is_null(value: Any) -> bool:
    """pandas fills its gaps with NaN or NA."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def without_none(record: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in record.items() if value is not None}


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


def holds_objects(value: Any) -> bool:
    """Whether it is a list of any kind, but no array or tensor of numbers."""
    return checks.is_listing(value) and (not hasattr(value, "dtype") or getattr(value.dtype, "kind", None) in _OBJECTS)


def items(what: str, value: Any, limit: int) -> list[Any]:
    """The entries of a list, an array, a column or a JSON array, or the rows of a table. A null has none."""
    value = from_json(what, value)
    if is_null(value):
        return []
    if isinstance(value, Mapping) and value and all(map(checks.is_listing, value.values())):
        return _rows(what, value, limit)
    if not checks.is_listing(value):
        raise ValueError(f"{what} must be a list, not {reprlib.repr(value)}")
    if length(value) > limit:
        raise ValueError(f"{what} has {length(value)} entries, and the limit is {limit}")
    if hasattr(value, "columns"):  # a DataFrame, which would give the names of its columns
        return list(value.to_dict("records"))
    return list(value)


def _rows(what: str, columns: Mapping[Any, Any], limit: int) -> list[dict[Any, Any]]:
    """`datasets` gives a Sequence of dicts as a dict of lists."""
    Copier(what).count(sum(map(length, columns.values())))
    lists = [items(what, column, limit) for column in columns.values()]
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"{what} is a dict of lists, which must all have one length")
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


class Copier:
    """Copies data, and counts it. Lists that share their entries can stand for more than any memory holds."""

    def __init__(self, what: str) -> None:
        self._what, self._values, self._characters = what, 0, 0

    def count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise ValueError(f"there are more than {MAX_VALUES} values in {self._what}")

    def copy(self, value: Any, depth: int = 0, *, strict: bool = True) -> Any:
        """Made of JSON's types only. Any other value is refused if `strict`, and otherwise becomes its string."""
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
            return {self._key(key): self.copy(item, depth + 1, strict=strict) for key, item in record.items()}
        if checks.is_listing(value):
            self.count(length(value))
            return [self.copy(item, depth + 1, strict=strict) for item in items(self._what, value, MAX_VALUES)]
        if getattr(value, "ndim", None) == 0:  # a scalar of NumPy's or torch's
            return self.copy(value.item(), depth + 1, strict=strict)
        if not strict:
            return self.copy(str(value))
        raise ValueError(f"{reprlib.repr(value)} in {self._what} is no value of JSON; give it as a string")

    def _key(self, key: Any) -> Any:
        if key is not None and not isinstance(key, str | int | float):
            raise ValueError(f"{reprlib.repr(key)} in {self._what} is no key of JSON")
        return self.copy(key)


def unpadded(value: Any, from_pandas: bool) -> Any:
    """Arrow gives each struct of a column the keys of all the others, with None. pandas then makes integers floats."""
    if isinstance(value, dict):
        return {key: unpadded(item, from_pandas) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [unpadded(item, from_pandas) for item in value]
    return int(value) if from_pandas and isinstance(value, float) and value.is_integer() else value
