"""JSON that is written in pieces, because a serialiser holds the GIL until it is done."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import pydantic_core

PIECE_VALUES = 1 << 16
_CHARACTERS_A_VALUE = 32  # which take as long to write as a number
_CONTAINERS = {list, tuple, dict}


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def is_small(value: Any) -> bool:
    """Whether it makes one piece. The answer never costs more than that piece would."""
    level, size = [value], 0
    while level:
        kinds = set(map(type, level))
        if str in kinds:
            size += sum(len(each) for each in level if type(each) is str) // _CHARACTERS_A_VALUE
        if not kinds <= _CONTAINERS:
            level = [each for each in level if type(each) in _CONTAINERS] if kinds & _CONTAINERS else []
        size += sum(map(len, level))
        if size > PIECE_VALUES:
            return False
        if dict in kinds:
            level = [each.values() if type(each) is dict else each for each in level]
        level = list(chain.from_iterable(level))
    return True


def pieces(value: Any) -> Iterator[bytes]:
    """Together, they are `to_json(value)`."""
    if isinstance(value, str) or is_small(value):
        yield to_json(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(str(key)) + b":"
            yield from pieces(item)
        yield b"}"
    else:
        yield b"["
        yield from _items(value, 0, len(value))
        yield b"]"


def _items(values: list[Any], start: int, end: int) -> Iterator[bytes]:
    if end - start == 1:
        yield from pieces(values[start])
    elif end - start <= PIECE_VALUES and is_small(values[start:end]):
        yield to_json(values[start:end])[1:-1]
    else:
        middle = (start + end) // 2
        yield from _items(values, start, middle)
        yield b","
        yield from _items(values, middle, end)
