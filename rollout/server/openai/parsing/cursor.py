"""Reading text that arrives in pieces.

A parser is a generator that yields when it needs more text. It never sees where one piece ends and the next begins,
so a stream reads the same as a whole reply, and nothing is scanned again when a piece arrives.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Parser = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the parser reads."""


class Cursor:
    def __init__(self) -> None:
        self.ended = False  # no more text will come
        self.cut = False  # and not because the model had finished
        self._text, self._at = "", 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def commit(self) -> str:
        """All that was read since the last commit."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def unread(self, text: str) -> None:
        """Put back the end of what `commit` has just returned."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    @property
    def uncommitted(self) -> str:
        return self.since(0) + self._text[self._at :]

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def at_end(self) -> Parser[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self.exhausted

    def peek(self, *markers: str) -> Parser[str | None]:
        """The first of the markers with which the text goes on."""
        for marker in markers:
            while (ahead := self._text[self._at : self._at + len(marker)]) != marker:
                if self.ended or not marker.startswith(ahead):
                    break
                yield
            else:
                return marker
        return None

    def accept(self, *markers: str) -> Parser[str | None]:
        marker = yield from self.peek(*markers)
        return marker and self._take(self._at + len(marker))

    def expect(self, *markers: str) -> Parser[str]:
        marker = yield from self.accept(*markers)
        if marker is None:
            rest = self._text[self._at : self._at + max(map(len, markers))]
            if any(each.startswith(rest) for each in markers):  # the text ends inside it
                self._take(len(self._text))
            raise MalformedError
        return marker

    def span(self, characters: re.Pattern[str]) -> Parser[str]:
        """As much as a pattern like `[a-z]*` matches."""
        mark = self.mark()
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._take(match.end())
            if self._at < len(self._text) or self.ended:
                return self.since(mark)
            yield

    def space(self) -> Parser[str]:
        return self.span(_SPACE)

    def piece(self, *markers: str) -> Parser[str]:
        """Whatever has arrived of the text before the next marker. Empty only at a marker, or at the end."""
        while True:
            match = _any_of(markers).search(self._text, self._at, partial=not self.ended) if markers else None
            end = len(self._text) if match is None else match.start()
            if end > self._at or self.ended or (match is not None and not match.partial):
                return self._take(end)
            yield

    def until(self, *markers: str) -> Parser[str]:
        """All the text before the next marker, or before the end."""
        mark = self.mark()
        while (yield from self.piece(*markers)):
            pass
        return self.since(mark)

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._taken.append(text)
        return text


@cache
def _any_of(markers: tuple[str, ...]) -> regex.Pattern[str]:
    return regex.compile("|".join(map(regex.escape, markers)))
