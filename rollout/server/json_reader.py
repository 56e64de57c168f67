"""JSON that is parsed as it arrives, a piece at a time.

A parser holds the GIL until it is done, and builds up to forty bytes for each that it reads. So a long text is cut at
commas. Each piece is made whole with the brackets that are open at its ends, parsed, and joined to those before.
"""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np
import pydantic_core

PIECE_BYTES = 1 << 17
_MAX_DEPTH = 200  # the parser's own limit
_CONTAINER_VALUES = 4  # an empty list or dict takes the memory of about so many numbers
_BOM = b"\xef\xbb\xbf"

# These stand for what comes before and after a piece, as items or as keys. No sender can know them.
_HEAD, _TAIL = secrets.token_hex(16), secrets.token_hex(16)
_COMMA, _QUOTE = b',"'
_IS_MARK = np.isin(np.arange(256), list(b"[]{},"))


class JsonReader:
    def __init__(self) -> None:
        self.values = 0  # in the text that has been scanned, with a list or an object as several
        self.path: list[Any] = []  # the lists and dicts that were open at the last cut, from the outermost
        self._text = bytearray()  # since the last cut
        self._scanned, self._parsed = 0, 0  # bytes of the text, and bytes before it
        self._in_string, self._open = False, b""  # at the end of the scan

    def add(self, data: bytes) -> None:
        self._text += data

    @property
    def has_piece(self) -> bool:
        return len(self._text) - self._scanned >= PIECE_BYTES

    def read_piece(self) -> None:
        window = _without_escapes(bytes(self._text[self._scanned : self._scanned + PIECE_BYTES]))
        if self._in_string and _QUOTE not in window:  # most of an image
            self._scanned += len(window)
            return
        codes = np.frombuffer(window, np.uint8)
        in_string = np.logical_xor.accumulate(codes == _QUOTE) ^ self._in_string
        places = np.flatnonzero(_IS_MARK[codes] & ~in_string)
        commas = places[codes[places] == _COMMA]
        end = int(commas[-1]) + 1 if len(commas) else len(window)
        brackets = codes[places[places < end]].tobytes().replace(b",", b"")

        self.values += len(commas) + _CONTAINER_VALUES * (brackets.count(b"[") + brackets.count(b"{"))
        self._in_string, self._open = bool(in_string[end - 1]), _unmatched(self._open + brackets)
        self._scanned += end
        is_broken = len(self._open) > _MAX_DEPTH or self._open.strip(b"[{")
        if len(commas) or is_broken:  # the parser names the fault
            self._cut()

    def finish(self) -> Any:
        """The whole value."""
        whole = self._join(self._parse(len(self._text), b""))
        self.path = []
        return whole

    def _cut(self) -> None:
        closing = self._open[::-1].translate(bytes.maketrans(b"[{", b"]}"))
        tail = f'"{_TAIL}"' if self._open.endswith(b"[") else f'"{_TAIL}":1'
        piece = self._parse(self._scanned, tail.encode() + closing)
        path = _take_tail(piece)
        self._join(piece, path)
        self.path, self._scanned = path, 0

    def _parse(self, end: int, suffix: bytes) -> Any:
        """Takes the text up to `end`."""
        prefix = "".join("[" if isinstance(level, list) else f'{{"{_HEAD}":' for level in self.path)
        start = len(_BOM) if not self._parsed and self._text.startswith(_BOM) else 0
        with memoryview(self._text) as text:
            piece = b"".join([f"{prefix}0,".encode() if prefix else b"", text[start:end], suffix])
        self._text = self._text[end:]
        try:
            value = pydantic_core.from_json(piece)
        except ValueError as error:
            reason = str(error)
            if "recursion limit" in reason:
                reason = f"it is nested more than {_MAX_DEPTH} levels deep"
            elif self._parsed:
                reason = f"{reason.partition(' at line')[0]} between bytes {self._parsed} and {self._parsed + end}"
            raise ValueError(f"the body is not JSON in UTF-8 that the server reads: {reason}") from None
        self._parsed += end
        return value

    def _join(self, piece: Any, path: list[Any] | None = None) -> Any:
        """Move a piece's items into what was open before it, and correct its own `path` for that."""
        whole = self.path[0] if self.path else piece
        for depth, earlier in enumerate(self.path):
            if isinstance(earlier, list):
                inner = piece.pop(0)
                earlier.extend(piece)
            else:
                inner = piece.pop(_HEAD)
                earlier.update(piece)
            if path and depth < len(path) and path[depth] is piece:
                path[depth] = earlier
            piece = inner
        return whole


def _without_escapes(window: bytes) -> bytes:
    """With no quote but those around strings. An escape that has only begun is left for the next window."""
    return window.replace(b"\\\\", b"__").replace(b'\\"', b"__").removesuffix(b"\\")


def _unmatched(brackets: bytes) -> bytes:
    for _ in range(_MAX_DEPTH):
        fewer = brackets.replace(b"[]", b"").replace(b"{}", b"")
        if len(fewer) == len(brackets):
            break
        brackets = fewer
    return brackets


def _take_tail(value: Any) -> list[Any]:
    """Remove the tail's stand-in, and return the lists and dicts around it; none if it is not in this value."""
    if isinstance(value, list):
        if value[-1:] == [_TAIL]:
            value.pop()
            return [value]
        inner = value[-1:]
    elif isinstance(value, dict):
        if value.pop(_TAIL, None):
            return [value]
        inner = list(reversed(value.values()))  # a key that comes twice keeps its first place
    else:
        return []
    path = next(filter(None, map(_take_tail, inner)), None)
    return [value, *path] if path else []
