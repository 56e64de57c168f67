"""gpt-oss's format: a reply is a series of messages, each with a channel and perhaps a recipient."""

from __future__ import annotations

import re

from rollout.server.openai.parsing.arguments import Signature
from rollout.server.openai.parsing.calls import CallFormat
from rollout.server.openai.parsing.cursor import MalformedError, Parser
from rollout.server.openai.parsing.lark import Lark
from rollout.server.openai.parsing.reply import ReasoningFormat, ReplyParser
from rollout.server.openai.parsing.values import make_call, read_json

START, CHANNEL, CONSTRAIN, MESSAGE, END = _TAGS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_STOPS = "<|call|>", "<|return|>"
_ENDS = END, *_STOPS
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")

ANALYSIS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", END, _TAGS, _STOPS)


class Harmony(CallFormat):
    tags, stops = _TAGS, _STOPS

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        """The template puts the recipient before the channel, and the model mostly after it."""
        recipient = lark.text(f" to=functions.{signature.name}")
        channel = channel_rule(lark, "commentary")
        header = f"({recipient} {channel} | {channel} {recipient}) {json_rule(lark)}"
        return f"{header} {lark.text(MESSAGE)} {signature.as_json(lark)}"


def channel_rule(lark: Lark, name: str) -> str:
    return f'{lark.text(CHANNEL)} "{name}"'


def json_rule(lark: Lark) -> str:
    """A header may say that its message is JSON."""
    return f'(" json" | " "? {lark.text(CONSTRAIN)} "json")?'


class HarmonyParser(ReplyParser):
    def _parse(self) -> Parser[None]:
        cursor, options = self._cursor, self._options
        if options.opened:
            yield from self._reasoning_until(*_ENDS, resumed=options.resumed)
        elif options.resumed:
            yield from self._answer()
        while not (yield from cursor.at_end()):
            if not (yield from cursor.peek(START, CHANNEL, " to=")):
                yield from self._content_until(START, CHANNEL)
                continue
            header = yield from cursor.until(MESSAGE)
            if (yield from cursor.accept(MESSAGE)):
                yield from self._message(header)
            elif not cursor.cut:
                self._add_content(cursor.commit())

    def _message(self, header: str) -> Parser[None]:
        recipient = _RECIPIENT.search(header)
        if recipient:
            yield from self._call(recipient[1])
        elif f"{CHANNEL}analysis" in header:
            yield from self._reasoning_until(*_ENDS)
        else:
            self._cursor.commit()
            yield from self._answer()

    def _answer(self) -> Parser[None]:
        ends = () if self._options.json_answer else _ENDS
        yield from self._content_until(*ends)
        yield from self._cursor.accept(*ends)
        self._cursor.commit()

    def _call(self, recipient: str) -> Parser[None]:
        """A message to any other recipient, such as `python`, stays content with its header."""
        cursor, functions = self._cursor, self._options.functions
        try:
            if not (recipient.startswith("functions.") and functions) and recipient not in functions:
                raise MalformedError
            call = make_call(recipient.removeprefix("functions."), (yield from read_json(cursor)))
            yield from cursor.space()
            if not (yield from cursor.at_end()):
                yield from cursor.expect(*_ENDS)
            self._emit(call)
        except MalformedError:
            self._add_content(cursor.commit())
            yield from self._answer()
