"""Writes a grammar in llguidance's Lark syntax. Each method returns an expression."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from rollout.common.limits import MAX_GRAMMAR_LENGTH
from rollout.sampling.grammar import JSON_STYLE
from rollout.server.openai.parsing.schemas import Schema, resolve, without_definitions

ANY = "ANY"  # any text, which no special token is
NEWLINES = r"/\n{0,2}/"  # few, or a weak model could fill its budget with them

_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def quoted(text: str) -> str:
    """For use inside a terminal."""
    return json.dumps(text)


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of those tags that are special tokens."""
        self._special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines = [rf"{ANY}: /(.|\n)*/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._reserved = self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """The name of a rule that is defined later, so that it can refer to itself."""
        self._reserved += 1
        return f"value_{self._reserved}"

    def spend(self, characters: int) -> None:
        """Work counts even where it adds no line, because references let a small schema ask for any amount."""
        self._size += characters
        if self._size > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"the schemas in tools need a grammar of more than {MAX_GRAMMAR_LENGTH} characters")

    def define(self, name: str, expression: str) -> None:
        self.spend(len(expression))
        self._lines.append(f"{name}: {expression}")

    def rule(self, expression: str) -> str:
        return self._named("rule", "", expression)

    def terminal(self, expression: str) -> str:
        return self._named("TERMINAL", "", expression)

    def _named(self, kind: str, attributes: str, expression: str) -> str:
        self.spend(len(expression))
        key = kind, attributes, expression
        if key not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self._lines.append(f"{self._names[key]}{attributes}: {expression}")
        return self._names[key]

    def text(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        words = [f"<[{self._special[piece]}]>" if piece in self._special else quoted(piece) for piece in pieces]
        return f"({' '.join(words)})" if words else '""'

    def upto(self, marker: str, body: str = ANY) -> str:
        """Text that fits the terminal `body`, and the first marker, whether as its token or letter by letter."""
        if body != ANY:
            body = self.terminal(f"({body}) & ~({ANY} {quoted(marker)} {ANY})")
        spelt = self._named("rule", "[lazy]", f"{body} {quoted(marker)}")
        head = self._splitter.split(marker)[0]
        if head == marker:
            return spelt
        before = self.terminal(f"{body} {quoted(head)}") if head else body
        return either([spelt, f"{before} {self.text(marker.removeprefix(head))}"])

    def json(self, schema: Schema, *, strict: bool, root: Schema | None = None) -> str:
        """Unless `strict`, a keyword that cannot be enforced is skipped. References point into `root`, if given."""
        schema = schema if root is None else self._with_definitions(schema, root)
        return self.rule("%json " + json.dumps({"x-guidance": {**JSON_STYLE, "lenient": not strict}, **schema}))

    def _with_definitions(self, schema: Schema, root: Schema) -> Schema:
        """A part of a schema, with those other parts that it needs."""
        parts, numbers = [schema], dict[str, int]()

        def redirected(match: re.Match[str]) -> str:
            if match[1] not in numbers:
                numbers[match[1]] = len(parts)
                parts.append(resolve(json.loads(match[1]), root))
            return f'"$ref": "#/$defs/{numbers[match[1]]}"'

        rewritten = []
        for part in parts:  # which grow meanwhile
            text = json.dumps(without_definitions(part))
            self.spend(len(text))
            rewritten.append(json.loads(_REFERENCE.sub(redirected, text)))
        return {**rewritten[0], "$defs": dict(enumerate(rewritten[1:], 1))} if numbers else dict(rewritten[0])
