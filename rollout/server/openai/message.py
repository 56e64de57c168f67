"""From the text of a chat's choices to their messages, and the sampling options that this needs."""

from __future__ import annotations

import secrets
import string
from typing import Any

from rollout.api.generate import Reply
from rollout.server.openai.handler import Json
from rollout.server.openai.host import HostSettings
from rollout.server.openai.parsing.dialect import THINK, Dialect, parser_for
from rollout.server.openai.parsing.grammar import Constraints, reply_grammar
from rollout.server.openai.parsing.lark import Lark
from rollout.server.openai.parsing.reply import Delta, ParseOptions, ReplyParser
from rollout.server.openai.parsing.specials import SpecialFilter, special_names
from rollout.server.openai.parsing.templated import TemplatedParser, describes_calls
from rollout.server.openai.schema import ChatRequest, Function


def check_calls_are_known(tokenizer: Any, dialect: Dialect, constraints: Constraints | None) -> None:
    if dialect.calls is not None:
        return
    if not describes_calls(tokenizer):
        raise ValueError(
            "tools are not supported for this model, since its chat template shows no known format of calls; "
            "launch the server with --tool-call-parser"
        )
    if constraints is not None:
        raise ValueError(
            "this model's calls can be read but not enforced, so its tools cannot be combined with strict, "
            "parallel_tool_calls=false, response_format, or a tool_choice other than 'auto'"
        )


def parse_options(
    body: ChatRequest,
    settings: HostSettings,
    dialect: Dialect,
    functions: dict[str, Function],
    constraints: Constraints | None,
    position: tuple[bool, bool],
) -> ParseOptions:
    opened, resumed = position
    separate = body.separate_reasoning
    if separate is None:
        # By default <think> stays in the content, which templates take back as it is. It would spoil JSON, though.
        asked = settings.reasoning_parser is not None or body.reasoning_effort not in (None, "none")
        separate = asked or dialect.reasoning != THINK or (opened and constraints is not None and constraints.rigid)
    if opened and separate and (body.regex or body.ebnf):
        raise ValueError(
            "regex and ebnf would constrain the reasoning that the prompt has opened; "
            "turn reasoning off, or pass separate_reasoning: false and allow for it"
        )
    return ParseOptions(
        reasoning=dialect.reasoning,
        calls=dialect.calls if functions else None,
        functions={name: function.parameters or {} for name, function in functions.items()},
        opened=opened,
        resumed=resumed,
        separate=separate,
        stream_reasoning=body.stream_reasoning is not False,
        json_answer=constraints is not None and constraints.answer is not None,
    )


class Messages:
    """Of one request. It changes `sampling`, so that the markers show and the promises are kept."""

    def __init__(self, tokenizer: Any, options: ParseOptions, constraints: Constraints | None, sampling: Json) -> None:
        self._tokenizer, self._options = tokenizer, options
        self.parses = options.separate or bool(options.functions)
        self._templated = bool(options.functions) and options.calls is None
        self._choices: dict[int, _Choice] = {}
        self._rigid = "regex" in sampling or "ebnf" in sampling or (constraints is not None and constraints.rigid)
        # SentencePiece marks a message's first word with a space, which the template puts back in the next turn.
        marks_words = tokenizer.convert_tokens_to_string(["▁", "a"]) == "a"
        self._word_space = " " if marks_words and not options.resumed else ""

        names = special_names(tokenizer)
        tags = {*options.reasoning.tags, *(() if options.calls is None else options.calls.tags)}
        stops = () if options.calls is None else options.calls.stops
        stops = tuple(dict.fromkeys([*options.reasoning.stops, *stops]))
        self._stop_at(stops, sampling)
        if constraints is not None:
            special = {name: token for token, name in names.items() if name in tags or name in stops}
            self._constrain(Lark(special), constraints, sampling)

        self._hidden: dict[int, str] = {}
        has_special_tags = self._templated or not tags.isdisjoint(names.values())
        skips = sampling.get("skip_special_tokens")
        if has_special_tags and skips is not False and (self.parses or skips is None):
            sampling["skip_special_tokens"] = False
            sampling.setdefault("spaces_between_special_tokens", False)
            if not self._templated:  # any of them may be a marker of its template
                self._hidden = {token: name for token, name in names.items() if name not in tags}

    def _stop_at(self, stops: tuple[str, ...], sampling: Json) -> None:
        """A checkpoint need not count them as EOS, and the model would go on to make up the tool's result."""
        for stop in stops:
            token = self._tokenizer.convert_tokens_to_ids(stop)
            if token is not None and token != self._tokenizer.unk_token_id:
                sampling["stop_token_ids"] = [*sampling.get("stop_token_ids", []), token]
            elif not sampling.get("ignore_eos"):
                given = sampling.get("stop", [])
                sampling["stop"] = [*([given] if isinstance(given, str) else given), stop]

    def _constrain(self, lark: Lark, constraints: Constraints, sampling: Json) -> None:
        options = self._options
        if not (constraints.signatures or options.opened or options.separate):
            return  # the engine's own json_schema will do
        for name in ("regex", "ebnf"):
            if name in sampling:
                other = "tool calls that are forced, strict or single" if constraints.signatures else "a JSON schema"
                raise ValueError(f"regex and ebnf cannot be combined with {other}")
        sampling.update(ebnf=reply_grammar(lark, options, constraints), json_schema=None)

    def read(self, index: int, reply: Reply) -> tuple[Json, bool]:
        """What is new in a choice's message, and whether the message has any call."""
        if index not in self._choices:
            self._choices[index] = _Choice(self._new_parser(), SpecialFilter(self._hidden), self._word_space)
        choice = self._choices[index]
        return choice.read(reply), choice.calls > 0

    def can_go_on(self, index: int) -> bool:
        """From where a choice was cut off. The request that continues it begins a new parser and a new grammar."""
        choice = self._choices[index]
        midway = choice.parser is not None and choice.parser.cut_midway
        return not (midway or choice.calls or (self._rigid and choice.has_content))

    def _new_parser(self) -> ReplyParser | TemplatedParser | None:
        if self._templated:
            return TemplatedParser(self._options, self._tokenizer)
        return parser_for(self._options) if self.parses else None


class _Choice:
    def __init__(self, parser: ReplyParser | TemplatedParser | None, specials: SpecialFilter, word_space: str) -> None:
        self.parser = parser
        self._specials = specials
        self._word_space = word_space
        self.calls = 0
        self.has_content = False

    def read(self, reply: Reply) -> Json:
        finish = reply["meta_info"]["finish_reason"]
        last = finish is not None
        text = self._specials.read(reply["text"], reply["output_ids"], last)
        if text:
            text, self._word_space = text.removeprefix(self._word_space), ""
        delta = Delta("", text, [])
        if self.parser is not None:
            delta = self.parser.read(text, last=last, cut=last and finish["type"] != "stop")
        self.has_content |= bool(delta.content)
        fields: Json = {"content": delta.content}
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        for call in delta.calls:
            made = {"index": self.calls, "id": _call_id(), "type": "function", "function": call._asdict()}
            fields.setdefault("tool_calls", []).append(made)
            self.calls += 1
        return fields


def _call_id() -> str:
    """Nine letters and digits, since Mistral's templates take no other."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
