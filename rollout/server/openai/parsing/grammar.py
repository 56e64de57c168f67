"""The grammar of a whole reply: reasoning, then calls or an answer."""

from __future__ import annotations

from dataclasses import dataclass, field

from rollout.server.openai.parsing import harmony
from rollout.server.openai.parsing.arguments import Signature
from rollout.server.openai.parsing.calls import NAME, BlockFormat, Llama3
from rollout.server.openai.parsing.lark import ANY, NEWLINES, Lark, either, quoted
from rollout.server.openai.parsing.reply import ParseOptions
from rollout.server.openai.parsing.schemas import Schema

MAX_CALLABLE = 512  # llguidance follows only so many alternatives at once


@dataclass(frozen=True)
class Constraints:
    """What a request asks of its replies."""

    signatures: list[Signature] = field(default_factory=list)  # the calls that may be made
    forced: bool = False  # at least one call, and no answer
    single: bool = False  # at most one call
    answer: Schema | None = None  # what a reply without calls fits

    @property
    def rigid(self) -> bool:
        """Whether they leave no room for free text."""
        return self.forced or self.answer is not None


def reply_grammar(lark: Lark, options: ParseOptions, constraints: Constraints) -> str:
    call = None
    if len(constraints.signatures) > MAX_CALLABLE:
        raise ValueError(f"at most {MAX_CALLABLE} tools can be called where calls are forced, strict or single")
    if options.calls is not None and constraints.signatures:
        for signature in constraints.signatures:
            if not (options.calls.quotes_names or NAME.fullmatch(signature.name)):
                raise ValueError(f"this model's tool calls cannot spell the name {signature.name!r:.80}")
        call = lark.rule(" | ".join(options.calls.call_rule(lark, signature) for signature in constraints.signatures))
    answer = None if constraints.answer is None or constraints.forced else lark.json(constraints.answer, strict=True)
    if options.reasoning == harmony.ANALYSIS:
        start = _messages(lark, options, constraints, call, answer)
        stops = harmony.ANALYSIS.stops
    else:
        start = f"{_reasoning(lark, options, constraints)} {_body(lark, options, constraints, call, answer)}"
        stops = () if options.calls is None else options.calls.stops
    return lark.source(f"{start} {either(map(lark.text, stops))}?" if stops else start)


def _reasoning(lark: Lark, options: ParseOptions, constraints: Constraints) -> str:
    opener, closer, *_ = options.reasoning
    rest = f"{lark.upto(closer)} {NEWLINES if constraints.rigid else ''}"
    if options.opened:
        return rest
    # Reasoning that stays in the content would spoil an answer in JSON.
    if options.resumed or (constraints.rigid and not options.separate):
        return ""
    return f"({lark.upto(opener, NEWLINES)} {rest})?"


def _body(lark: Lark, options: ParseOptions, constraints: Constraints, call: str | None, answer: str | None) -> str:
    call_format = options.calls
    if call is None or not isinstance(call_format, BlockFormat):
        assert answer is not None
        return answer
    block = call_format.block_rule(lark, call, constraints.single)
    if isinstance(call_format, Llama3):
        return _bare_call(lark, call_format, constraints, block)
    if not constraints.rigid:  # free text, in which an opener commits the model to a call
        opened = f"{lark.upto(call_format.opener)} {block}"
        return f"({ANY} | {opened})" if constraints.single else f"({opened})* {ANY}"
    calls = f"{lark.text(call_format.opener)} {block}"
    if call_format.separator is not None and not constraints.single:
        calls = f"{calls} ({lark.text(call_format.separator)} {calls})*"
    return calls if answer is None else either([calls, answer])


def _bare_call(lark: Lark, call_format: Llama3, constraints: Constraints, block: str) -> str:
    call = f"{lark.text(call_format.opener)}? {block}"
    if constraints.forced:
        return call
    if constraints.answer is not None:
        raise ValueError(
            "response_format cannot be combined with tools for this model, whose calls are bare JSON too; "
            "set tool_choice to 'none' or 'required'"
        )
    like_a_call = rf"(/\s*{call_format.beginning}/ {ANY}) | ({ANY} {quoted(call_format.opener)} {ANY})"
    return either([lark.terminal(f"{ANY} & ~({like_a_call})"), f"{NEWLINES} {call}"])


def _messages(lark: Lark, options: ParseOptions, constraints: Constraints, call: str | None, answer: str | None) -> str:
    message = lark.text(harmony.MESSAGE)
    rest = f'{lark.upto(harmony.END)} {lark.text(harmony.START)} "assistant"'
    if options.resumed and not options.opened:  # inside the final message
        if constraints.forced:
            raise ValueError("tool_choice cannot force a call in a final message that this model continues")
        return answer or ANY
    before = [rest] if options.opened else []
    if not options.opened and (options.separate or not constraints.rigid):
        before.append(f"({harmony.channel_rule(lark, 'analysis')} {message} {rest})?")
    if not constraints.rigid:  # a preamble for the user
        before.append(f"({harmony.channel_rule(lark, 'commentary')} {message} {rest})?")
    last = [] if call is None else [call]
    if not constraints.forced:
        last.append(f"{harmony.channel_rule(lark, 'final')} {harmony.json_rule(lark)} {message} {answer or ANY}")
    return " ".join([*before, either(last)])
