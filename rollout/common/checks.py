"""Checks of single values that users hand in. Each returns the value as a plain Python object."""

from __future__ import annotations

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rollout.common.limits import MAX_CALL_TOKENS, MAX_LIST_LENGTH


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise ValueError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if low is not None and int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if high is not None and int(value) > high:
        raise ValueError(f"{name} must be at most {high}, not {value}")
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, not {reprlib.repr(value)}")
    given: Any = value
    if not (low <= given <= high) or (above and given == low) or math.isinf(given):
        raise ValueError(f"{name} must be in {'(' if above else '['}{low:g}, {high:g}], not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return value


def string(name: str, value: Any, longest: int | None = None) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be a string that is not empty, not {reprlib.repr(value)}")
    if longest is not None and len(value) > longest:
        raise ValueError(f"{name} has {len(value)} characters, and the limit is {longest}")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {reprlib.repr(value)}")
    return value


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {reprlib.repr(value)}")
    return dict(value)


def is_listing(value: Any) -> bool:
    """Whether the value is a sequence other than text, or an array or tensor with at least one axis."""
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes | bytearray)
    return getattr(value, "ndim", 0) > 0


def listing(name: str, value: Any, length: int | None = None, *, most: int = MAX_LIST_LENGTH) -> list[Any]:
    if not is_listing(value) or hasattr(value, "columns"):  # a DataFrame would give its column names
        raise ValueError(f"{name} must be a list, not {reprlib.repr(value)}")
    if length is not None and len(value) != length:
        raise ValueError(f"{name} has {len(value)} entries where {length} are needed")
    if len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries, and the limit is {most}")
    cells = math.prod(getattr(value, "shape", ()))
    if cells > MAX_CALL_TOKENS:  # a broadcast view takes no memory yet
        raise ValueError(f"{name} has {cells} values, and the limit is {MAX_CALL_TOKENS}")
    return value.tolist() if hasattr(value, "tolist") else list(value)


def each(name: str, value: Any, count: int) -> list[Any]:
    """`count` values, from a list of as many or from one that all share."""
    return listing(name, value, count) if is_listing(value) else [value] * count


def known(kind: str, names: Iterable[Any], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            close = difflib.get_close_matches(str(name)[:200], allowed, n=1)
            raise ValueError(f"unknown {kind} {name!r:.200}" + (f"; did you mean {close[0]!r}?" if close else ""))
