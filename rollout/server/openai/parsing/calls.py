"""The formats of tool calls. Each has a parser, and a grammar whose every text that parser reads."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from rollout.server.openai.parsing.arguments import GemmaArguments, Signature, bare_value, keyed_arguments
from rollout.server.openai.parsing.cursor import Cursor, MalformedError, Parser
from rollout.server.openai.parsing.lark import Lark, either
from rollout.server.openai.parsing.schemas import Schema, only_strings, types_of
from rollout.server.openai.parsing.values import (
    GEMMA_QUOTE,
    Call,
    call_from_object,
    make_call,
    parse_literal,
    read_gemma_value,
    read_json,
    typed,
)

Functions = Mapping[str, Schema]  # the parameters of each
Emit = Callable[[Call], None]

NAME = re.compile(r'[^\s<>\[\]{}"]*')  # of a function, where it is not a JSON string
_KEY = re.compile(r'[^<>"\n]*')


class CallFormat(ABC):
    tags: tuple[str, ...]  # the markers that a tokenizer may have as special tokens
    stops: tuple[str, ...] = ()  # with which the model hands over to the tools
    sign = ""  # in a rendered call, it tells this format from another with the same parser
    quotes_names = False

    @abstractmethod
    def call_rule(self, lark: Lark, signature: Signature) -> str: ...


class BlockFormat(CallFormat):
    """Calls stand in the text, in blocks of one or several."""

    opener: str
    separator: str | None = None  # between two blocks; None if a reply has only one

    @abstractmethod
    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        """A block, after its opener. Each call is emitted as soon as it has ended."""

    def block_rule(self, lark: Lark, call: str, single: bool) -> str:
        """A block, after its opener."""
        return call


def _close(cursor: Cursor, closer: str) -> Parser[None]:
    """Agents make the closer a stop string, which is trimmed from the text."""
    yield from cursor.space()
    if not (yield from cursor.at_end()) or cursor.cut:
        yield from cursor.expect(closer)


def _head(signature: Signature, key: str) -> str:
    return f'{{"name": {json.dumps(signature.name, ensure_ascii=False)}, "{key}": '


class Hermes(BlockFormat):
    """<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

    opener, closer = tags = "<tool_call>", "</tool_call>"
    separator, quotes_names = "\n", True

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        call = call_from_object((yield from read_json(cursor)))
        yield from _close(cursor, self.closer)
        emit(call)

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        head, tail = "\n" + _head(signature, "arguments"), "}\n" + self.closer
        return f"{lark.text(head)} {signature.as_json(lark)} {lark.text(tail)}"


class Llama3(BlockFormat):
    """{"name": "f", "parameters": {"a": 1}}, as the start of the reply or after the opener."""

    opener = "<|python_tag|>"
    tags = (opener,)
    stops = ("<|eom_id|>",)
    quotes_names = True
    beginning = r'\{\s*"(name|type|parameters|arguments)"'

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        while True:
            mark = cursor.mark()
            written = yield from read_json(cursor)
            call = call_from_object(written)
            # Nothing else tells a call from an answer in JSON.
            if call.name not in functions or not re.match(self.beginning, cursor.since(mark).lstrip()):
                raise MalformedError
            emit(call)
            yield from cursor.space()
            yield from cursor.accept(";")
            yield from cursor.space()
            if not (yield from cursor.peek("{")):
                return

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        return f'{lark.text(_head(signature, "parameters"))} {signature.as_json(lark)} "}}"'


class MistralList(BlockFormat):
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]. The parser also takes the newer form."""

    opener = "[TOOL_CALLS]"
    tags, quotes_names = (opener, "[CALL_ID]", "[ARGS]"), True

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        yield from cursor.space()
        name = yield from cursor.span(NAME)
        if name:
            if (yield from cursor.accept("[CALL_ID]")):
                yield from cursor.span(NAME)
            yield from cursor.expect("[ARGS]")
            emit(make_call(name, (yield from read_json(cursor))))
            return
        written = yield from read_json(cursor)
        if not written or not isinstance(written, list):
            raise MalformedError
        for call in [*map(call_from_object, written)]:  # all of them or none
            emit(call)

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        return f'{lark.text(_head(signature, "arguments"))} {signature.as_json(lark)} "}}"'

    def block_rule(self, lark: Lark, call: str, single: bool) -> str:
        more = "" if single else f'(", " {call})*'
        return f'" "? "[" {call} {more} "]"'


class Mistral(MistralList):
    """[TOOL_CALLS]f[ARGS]{"a": 1}"""

    separator = ""
    sign = "[ARGS]"
    quotes_names = False

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        call_id = f"({lark.text('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{lark.text(signature.name)} {call_id} {lark.text('[ARGS]')} {signature.as_json(lark)}"

    def block_rule(self, lark: Lark, call: str, single: bool) -> str:
        return call


class _Section(BlockFormat):
    """A block with a pair of markers around each of its calls."""

    closer: str
    call_opener: str
    gap = ""  # between its calls

    @abstractmethod
    def read_call(self, cursor: Cursor, functions: Functions) -> Parser[Call]: ...

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        yield from cursor.space()
        marker = yield from cursor.expect(self.call_opener)
        while marker == self.call_opener:
            emit((yield from self.read_call(cursor, functions)))
            yield from cursor.space()
            if (yield from cursor.at_end()):
                return
            marker = yield from cursor.expect(self.call_opener, self.closer)

    def block_rule(self, lark: Lark, call: str, single: bool) -> str:
        call = f"{lark.text(self.call_opener)} {call}"
        more = "" if single else f"({lark.text(self.gap)} {call})*"
        return f"{call} {more} {lark.text(self.closer)}"


def _deepseek_tag(words: str) -> str:
    return f"<\uff5ctool▁{words.replace(' ', '▁')}\uff5c>"


class DeepSeekV31(_Section):
    """The name, a separator and JSON, for each call of a section."""

    tags = tuple(map(_deepseek_tag, ("calls begin", "calls end", "call begin", "call end", "sep")))
    opener, closer, call_opener, call_closer, divider = tags
    layout = f"NAME{divider}ARGUMENTS"  # of one call, between its markers

    def read_call(self, cursor: Cursor, functions: Functions) -> Parser[Call]:
        name = yield from cursor.span(NAME)
        yield from cursor.expect(self.divider)
        call = make_call(name, (yield from read_json(cursor)))
        yield from _close(cursor, self.call_closer)
        return call

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        head, tail = self.layout.split("ARGUMENTS")
        head = head.replace("NAME", signature.name)
        return f"{lark.text(head)} {signature.as_json(lark)} {lark.text(tail + self.call_closer)}"


class DeepSeekV3(DeepSeekV31):
    """The word `function`, a separator, the name, and JSON in a Markdown fence."""

    layout = f"function{DeepSeekV31.divider}NAME\n```json\nARGUMENTS\n```"
    gap = "\n"

    def read_call(self, cursor: Cursor, functions: Functions) -> Parser[Call]:
        yield from cursor.expect(f"function{self.divider}")
        name = yield from cursor.span(NAME)
        yield from cursor.space()
        yield from cursor.expect("```json")
        call = make_call(name, (yield from read_json(cursor)))
        yield from cursor.space()
        yield from cursor.expect("```")
        yield from _close(cursor, self.call_closer)
        return call


def _read_value(cursor: Cursor, closer: str, followers: tuple[str, ...], block_closer: str) -> Parser[str]:
    """Nothing in a value is escaped, so its closer is the first that is followed by what may follow a value."""
    parts = [(yield from cursor.until(closer))]
    while True:
        yield from cursor.expect(closer)
        space = yield from cursor.space()
        if (yield from cursor.peek(*followers)) or (yield from cursor.at_end()):
            return "".join(parts)
        parts += [closer, space, (yield from cursor.until(closer, block_closer))]


def _add(arguments: dict[str, Any], key: str, value: Any) -> None:
    if not key or key in arguments:
        raise MalformedError
    arguments[key] = value


class Dsml(_Section):
    """DeepSeek's XML, from V3.2 on. An attribute says whether a value is a string or JSON."""

    tags = ("\uff5cDSML\uff5c",)

    def __init__(self, section: str, space: str = "") -> None:
        prefix = self.tags[0] + space
        self.opener, self.closer = f"<{prefix}{section}>", f"</{prefix}{section}>"
        self.call_opener, self._call_closer = f'<{prefix}invoke name="', f"</{prefix}invoke>"
        self._key_opener, self._value_closer = f'<{prefix}parameter name="', f"</{prefix}parameter>"

    def read_call(self, cursor: Cursor, functions: Functions) -> Parser[Call]:
        name = yield from cursor.span(NAME)
        yield from cursor.expect('">')
        yield from cursor.space()
        arguments = (yield from read_json(cursor)) if (yield from cursor.peek("{")) else {}
        while (yield from cursor.accept(self._key_opener)):
            key = yield from cursor.span(_KEY)
            kind = yield from cursor.expect('" string="true">', '" string="false">')
            followers = self._key_opener, self._call_closer
            text = yield from _read_value(cursor, self._value_closer, followers, self.closer)
            _add(arguments, key, text if "true" in kind else parse_literal(text))
        yield from _close(cursor, self._call_closer)
        return make_call(name, arguments)

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        def member(key: str, schema: Any) -> str:
            types, forms = types_of(schema, signature.parameters), []
            schema = schema if isinstance(schema, dict) else {}
            if not types or "string" in types:
                value = bare_value(lark, signature, only_strings(schema, signature.parameters), self._value_closer)
                forms.append(f'"true\\">" {value}')
            if types != {"string"}:
                value = lark.json(schema, strict=signature.strict, root=signature.parameters)
                forms.append(f'"false\\">" {value} {lark.text(self._value_closer)}')
            return f'{lark.text(self._key_opener)} {key} "\\" string=\\"" {either(forms)} "\\n"'

        head = lark.text(f'{signature.name}">\n')
        arguments = keyed_arguments(lark, signature, member)
        return f'{head} {arguments} "\\n"? {lark.text(self._call_closer)} "\\n"'

    def block_rule(self, lark: Lark, call: str, single: bool) -> str:
        return f'"\\n" {super().block_rule(lark, call, single)}'


class QwenXml(BlockFormat):
    """<tool_call><function=f><parameter=a>1</parameter></function></tool_call>, each on a line of its own."""

    opener, closer = tags = Hermes.tags
    separator = "\n"

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        yield from cursor.space()
        yield from cursor.expect("<function=")
        name = yield from cursor.span(NAME)
        yield from cursor.expect(">")
        yield from cursor.space()
        arguments: dict[str, Any] = {}
        followers = "<parameter=", "</function>"
        while (yield from cursor.expect(*followers)) == "<parameter=":
            key = yield from cursor.span(_KEY)
            yield from cursor.expect(">")
            text = yield from _read_value(cursor, "</parameter>", followers, self.closer)
            _add(arguments, key, typed(text.removeprefix("\n").removesuffix("\n"), functions.get(name, {}), key))
        yield from _close(cursor, self.closer)
        emit(make_call(name, arguments))

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        def member(key: str, schema: Any) -> str:
            value = bare_value(lark, signature, schema, "</parameter>", padding="\n")
            return f'"<parameter=" {key} ">\\n" {value} "\\n"'

        head, tail = f"\n<function={signature.name}>\n", f"</function>\n{self.closer}"
        return f"{lark.text(head)} {keyed_arguments(lark, signature, member)} {lark.text(tail)}"


class Glm(BlockFormat):
    """<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>. GLM 4.5 has newlines in between."""

    opener, closer = Hermes.tags
    tags = opener, closer, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    stops = ("<|observation|>",)

    def __init__(self, gap: str) -> None:
        self.separator = self._gap = gap
        self.sign = f"{gap}<arg_key>"

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        yield from cursor.space()
        name = yield from cursor.span(NAME)
        yield from cursor.space()
        arguments: dict[str, Any] = {}
        while (yield from cursor.accept("<arg_key>")):
            key = yield from cursor.span(_KEY)
            yield from cursor.expect("</arg_key>")
            yield from cursor.space()
            yield from cursor.expect("<arg_value>")
            text = yield from _read_value(cursor, "</arg_value>", ("<arg_key>", self.closer), self.closer)
            _add(arguments, key, typed(text, functions.get(name, {}), key))
        yield from _close(cursor, self.closer)
        emit(make_call(name, arguments))

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        def member(key: str, schema: Any) -> str:
            middle = lark.text(f"</arg_key>{self._gap}<arg_value>")
            value = bare_value(lark, signature, schema, "</arg_value>")
            return f"{lark.text('<arg_key>')} {key} {middle} {value} {lark.text(self._gap)}"

        head = lark.text(signature.name + self._gap)
        return f"{head} {keyed_arguments(lark, signature, member)} {lark.text(self.closer)}"


class Gemma4(BlockFormat):
    """<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>"""

    opener, closer = "<|tool_call>", "<tool_call|>"
    tags = opener, closer, GEMMA_QUOTE
    separator, stops = "", ("<|tool_response>",)

    def read(self, cursor: Cursor, functions: Functions, emit: Emit) -> Parser[None]:
        yield from cursor.expect("call:")
        name = yield from cursor.span(NAME)
        call = make_call(name, (yield from read_gemma_value(cursor)))
        yield from _close(cursor, self.closer)
        emit(call)

    def call_rule(self, lark: Lark, signature: Signature) -> str:
        arguments = GemmaArguments(lark, signature).rule()
        return f"{lark.text(f'call:{signature.name}')} {arguments} {lark.text(self.closer)}"
