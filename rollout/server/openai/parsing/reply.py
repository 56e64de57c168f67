"""Splits a reply, as it arrives, into reasoning, content and calls. What is not well formed stays content."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout.server.openai.parsing.calls import BlockFormat, CallFormat, Functions, Llama3
from rollout.server.openai.parsing.cursor import Cursor, MalformedError, Parser
from rollout.server.openai.parsing.values import Call

# A malformed call may have swallowed the opener of a good one, so its text is read again. To keep the cost linear,
# that happens only so often with a long one.
_SHORT, _LONG_REREADS = 128, 16


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    tags: tuple[str, ...]  # the markers that a tokenizer may have as special tokens
    stops: tuple[str, ...] = ()  # that end a reply


@dataclass(frozen=True)
class ParseOptions:
    """How the replies to one request are read."""

    reasoning: ReasoningFormat
    calls: CallFormat | None = None
    functions: Functions = field(default_factory=dict)
    opened: bool = False  # the prompt ends inside the reasoning
    resumed: bool = False  # the prompt has some of the text, which the reply continues
    separate: bool = True  # or else reasoning stays in the content, with its markers
    stream_reasoning: bool = True  # or else it comes in one piece
    json_answer: bool = False  # the content is JSON, whose strings may hold any marker


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class _Text:
    """White space at its end waits, because before a marker it is the format's."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        words = text.rstrip()
        if words:
            self.keep_space()
            self._parts.append(words)
        self._space.append(text[len(words) :])

    def keep_space(self) -> None:
        self._parts += self._space
        self._space = []

    def drop_space(self) -> None:
        self._space = []

    def take(self) -> str:
        parts, self._parts = self._parts, []
        return "".join(parts)


class ReplyParser(ABC):
    """Of one reply."""

    def __init__(self, options: ParseOptions) -> None:
        self._options, self._cursor = options, Cursor()
        self._content, self._reasoning = _Text(), _Text()
        self._calls: list[Call] = []
        self._in_reasoning = self._has_reasoning = self._after_call = False
        self._parser = self._parse()
        self.cut_midway = False  # in a call or a marker, whose rest another parser would take for text

    @abstractmethod
    def _parse(self) -> Parser[None]: ...

    def read(self, text: str, *, last: bool = True, cut: bool = False) -> Delta:
        """What has become certain. The `last` piece is `cut` if the model had not finished."""
        self._cursor.feed(text)
        if cut:
            next(self._parser, None)
            self.cut_midway = bool(self._cursor.uncommitted.strip())
        self._cursor.ended, self._cursor.cut = last, cut
        next(self._parser, None)
        if last and not self._after_call:
            self._content.keep_space()
        waits = self._in_reasoning and not self._options.stream_reasoning
        calls, self._calls = self._calls, []
        return Delta("" if waits else self._reasoning.take(), self._content.take(), calls)

    def _add_content(self, text: str) -> None:
        self._content.add(text)
        self._after_call = self._after_call and not text.strip()

    def _emit(self, call: Call) -> None:
        self._cursor.commit()
        self._content.drop_space()
        self._calls.append(call)
        self._after_call = True

    def _content_until(self, *markers: str) -> Parser[None]:
        while (yield from self._cursor.piece(*markers)):
            self._add_content(self._cursor.commit())

    def _reasoning_until(self, *closers: str, resumed: bool = False) -> Parser[None]:
        """The reasoning, after its opener, and its closer."""
        cursor = self._cursor
        if not self._options.separate:
            self._add_content(cursor.commit())
            yield from self._content_until(*closers)
            yield from cursor.accept(*closers)
            self._add_content(cursor.commit())
            return
        if not resumed:
            yield from cursor.space()
        cursor.commit()
        self._in_reasoning = True
        if self._has_reasoning:
            self._reasoning.add("\n")
        while (yield from cursor.piece(*closers)):
            self._reasoning.add(cursor.commit())
            self._has_reasoning = True
        if (yield from cursor.accept(*closers)):
            self._reasoning.drop_space()
        self._reasoning.keep_space()
        cursor.commit()
        self._in_reasoning = False


class TagParser(ReplyParser):
    """For models that mark reasoning and calls inside one text."""

    def __init__(self, options: ParseOptions) -> None:
        super().__init__(options)
        self._format = options.calls if isinstance(options.calls, BlockFormat) else None
        self._rereads = _LONG_REREADS

    def _parse(self) -> Parser[None]:
        cursor, options = self._cursor, self._options
        openers = [] if self._format is None else [self._format.opener]
        if options.opened or not options.resumed:
            yield from self._beginning()
        if isinstance(self._format, Llama3) and (yield from cursor.peek("{")):
            yield from self._block()
        if options.json_answer and not (yield from cursor.peek(*openers)):
            yield from self._content_until()
        markers = [*openers, options.reasoning.opener]
        while True:
            yield from self._content_until(*markers)
            marker = yield from cursor.accept(*markers)
            if marker is None:
                return
            if marker in openers:
                yield from self._block()
            elif not (yield from self._later_reasoning()):
                markers = openers

    def _beginning(self) -> Parser[None]:
        cursor, options = self._cursor, self._options
        opened = options.opened
        if not options.resumed:
            yield from cursor.space()
            # A model may write the opener although its template has done so.
            opened |= bool((yield from cursor.accept(options.reasoning.opener)))
        if opened:
            yield from self._reasoning_until(options.reasoning.closer, resumed=options.resumed)
            yield from cursor.space()
        space = cursor.commit()
        if not (opened and options.separate):
            self._add_content(space)

    def _later_reasoning(self) -> Parser[bool]:
        """False if the model finished without closing it: then the text only spoke of the opener."""
        cursor, (opener, closer, *_) = self._cursor, self._options.reasoning
        inside = yield from cursor.until(closer)
        is_reasoning = not cursor.exhausted or cursor.cut
        cursor.commit()
        cursor.unread(inside)
        if not (is_reasoning and self._options.separate):
            self._add_content(opener)
        if is_reasoning:
            yield from self._reasoning_until(closer)
        return is_reasoning

    def _block(self) -> Parser[None]:
        assert self._format is not None
        cursor = self._cursor
        try:
            yield from self._format.read(cursor, self._options.functions, self._emit)
            cursor.commit()
        except MalformedError:
            # In a call that was cut off, an opener is part of an argument.
            cut_off = (yield from cursor.at_end()) and cursor.cut
            text = cursor.commit()
            self._rereads -= len(text) > _SHORT
            if cut_off or (len(text) > _SHORT and self._rereads < 0):
                self._add_content(text)
            else:
                self._add_content(text[:1])
                cursor.unread(text[1:])
