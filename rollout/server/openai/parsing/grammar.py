"""The grammar of a whole reply: reasoning, then calls or an answer."""

from __future__ import annotations

from dataclasses import dataclass, field

from rollout.server.openai.parsing import harmony
from rollout.server.openai.parsing.arguments import Signature
from rollout.server.openai.parsing.calls import NAME, BlockFormat, Llama3
from rollout.server.openai.parsing.lark import ANY, NEWLINES, Lark, either, quoted
from rollout.server.openai.parsing.reader import Reading
from rollout.server.openai.parsing.schemas import Schema

MAX_CALLABLE = 512  # llguidance follows only so many alternatives at once


@dataclass(frozen=True)
class Promises:
    """What a request asks of its replies."""

    signatures: list[Signature] = field(default_factory=list)  # the calls that may be made
    forced: bool = False  # at least one call, and no answer
    single: bool = False  # at most one call
    answer: Schema | None = None  # what a reply without calls fits

    @property
    def rigid(self) -> bool:
        """Whether they leave no room for free text."""
        return self.forced or self.answer is not None


def reply_grammar(lark: Lark, reading: Reading, promises: Promises) -> str:
    call = None
    if len(promises.signatures) > MAX_CALLABLE:
        raise ValueError(f"at most {MAX_CALLABLE} tools can be called where calls are forced, strict or single")
    if reading.calls is not None and promises.signatures:
        for signature in promises.signatures:
            if not (reading.calls.quotes_names or NAME.fullmatch(signature.name)):
                raise ValueError(f"this model's tool calls cannot spell the name {signature.name!r:.80}")
        call = lark.rule(" | ".join(reading.calls.call_rule(lark, signature) for signature in promises.signatures))
    answer = None if promises.answer is None or promises.forced else lark.json(promises.answer, strict=True)
    if reading.reasoning == harmony.ANALYSIS:
        start = _messages(lark, reading, promises, call, answer)
        stops = harmony.ANALYSIS.stops
    else:
        start = f"{_reasoning(lark, reading, promises)} {_body(lark, reading, promises, call, answer)}"
        stops = () if reading.calls is None else reading.calls.stops
    return lark.source(f"{start} {either(map(lark.text, stops))}?" if stops else start)


def _reasoning(lark: Lark, reading: Reading, promises: Promises) -> str:
    opener, closer, *_ = reading.reasoning
    rest = f"{lark.upto(closer)} {NEWLINES if promises.rigid else ''}"
    if reading.opened:
        return rest
    # Reasoning that stays in the content would spoil an answer in JSON.
    if reading.resumed or (promises.rigid and not reading.separate):
        return ""
    return f"({lark.upto(opener, NEWLINES)} {rest})?"


def _body(lark: Lark, reading: Reading, promises: Promises, call: str | None, answer: str | None) -> str:
    written = reading.calls
    if call is None or not isinstance(written, BlockFormat):
        assert answer is not None
        return answer
    block = written.block_rule(lark, call, promises.single)
    if isinstance(written, Llama3):
        return _bare_call(lark, written, promises, block)
    if not promises.rigid:  # free text, in which an opener commits the model to a call
        opened = f"{lark.upto(written.opener)} {block}"
        return f"({ANY} | {opened})" if promises.single else f"({opened})* {ANY}"
    calls = f"{lark.text(written.opener)} {block}"
    if written.separator is not None and not promises.single:
        calls = f"{calls} ({lark.text(written.separator)} {calls})*"
    return calls if answer is None else either([calls, answer])


def _bare_call(lark: Lark, written: Llama3, promises: Promises, block: str) -> str:
    call = f"{lark.text(written.opener)}? {block}"
    if promises.forced:
        return call
    if promises.answer is not None:
        raise ValueError(
            "response_format cannot be combined with tools for this model, whose calls are bare JSON too; "
            "set tool_choice to 'none' or 'required'"
        )
    like_a_call = rf"(/\s*{written.beginning}/ {ANY}) | ({ANY} {quoted(written.opener)} {ANY})"
    return either([lark.terminal(f"{ANY} & ~({like_a_call})"), f"{NEWLINES} {call}"])


def _messages(lark: Lark, reading: Reading, promises: Promises, call: str | None, answer: str | None) -> str:
    message = lark.text(harmony.MESSAGE)
    rest = f'{lark.upto(harmony.END)} {lark.text(harmony.START)} "assistant"'
    if reading.resumed and not reading.opened:  # inside the final message
        if promises.forced:
            raise ValueError("tool_choice cannot force a call in a final message that this model continues")
        return answer or ANY
    before = [rest] if reading.opened else []
    if not reading.opened and (reading.separate or not promises.rigid):
        before.append(f"({harmony.channel_rule(lark, 'analysis')} {message} {rest})?")
    if not promises.rigid:  # a preamble for the user
        before.append(f"({harmony.channel_rule(lark, 'commentary')} {message} {rest})?")
    last = [] if call is None else [call]
    if not promises.forced:
        last.append(f"{harmony.channel_rule(lark, 'final')} {harmony.json_rule(lark)} {message} {answer or ANY}")
    return " ".join([*before, either(last)])
