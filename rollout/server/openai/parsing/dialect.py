"""Which formats a model writes. Unless a flag names them, its chat template shows them."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from rollout.server.openai.parser_names import ALWAYS_REASONING, CALL_PARSERS, REASONING_PARSERS
from rollout.server.openai.parsing import calls
from rollout.server.openai.parsing.harmony import ANALYSIS, CHANNEL, MESSAGE, Harmony, HarmonyParser
from rollout.server.openai.parsing.reply import ParseOptions, ReasoningFormat, ReplyParser, TagParser
from rollout.server.openai.parsing.values import make_call

THINK = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
REASONING_FORMATS = {
    "harmony": ANALYSIS,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>")),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷", ("◁think▷", "◁/think▷")),
    "think": THINK,
}
# The first that reads a template's own rendering of a call is the model's.
CALL_FORMATS: dict[str, calls.CallFormat] = {
    "hermes": calls.Hermes(),
    "qwen_xml": calls.QwenXml(),
    "glm45": calls.Glm(gap="\n"),
    "glm47": calls.Glm(gap=""),
    "mistral": calls.Mistral(),
    "mistral_list": calls.MistralList(),
    "deepseek_v3": calls.DeepSeekV3(),
    "deepseek_v31": calls.DeepSeekV31(),
    "deepseek_v32": calls.Dsml("function_calls"),
    "deepseek_v4": calls.Dsml("tool_calls"),
    "deepseek_v41": calls.Dsml("calls", space=" "),
    "gemma4": calls.Gemma4(),
    "harmony": Harmony(),
    "llama3": calls.Llama3(),
}

_QUESTION = "a question to look for"
_NAME = "function_to_look_for"
_ARGUMENTS = {"place": "Cork"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "A town"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "The tide", "parameters": _PARAMETERS}}]
_ASKED = [{"role": "user", "content": _QUESTION}]


def parser_for(options: ParseOptions) -> ReplyParser:
    return HarmonyParser(options) if options.reasoning == ANALYSIS else TagParser(options)


def dialect_of(tokenizer: Any, call_parser: str | None, reasoning_parser: str | None) -> Dialect:
    return _cached_dialect(tokenizer, str(tokenizer.chat_template), call_parser, reasoning_parser)


class Dialect:
    def __init__(self, tokenizer: Any, template: str, call_parser: str | None, reasoning_parser: str | None) -> None:
        self._tokenizer, self._always_reasons = tokenizer, reasoning_parser in ALWAYS_REASONING
        self._named_calls = [CALL_FORMATS[name] for name in CALL_PARSERS.get(call_parser or "auto", ())]
        named = "harmony" if call_parser == "gpt-oss" else REASONING_PARSERS.get(reasoning_parser or "auto")
        # Any model can be taught to reason in <think>, whatever its template.
        shown = next((each for each in REASONING_FORMATS.values() if each.opener in template), THINK)
        self.reasoning = shown if named is None else REASONING_FORMATS[named]

    def render(self, messages: list[Any] = _ASKED, **options: Any) -> str | None:
        """None if the template does not take this."""
        with suppress(Exception):  # a template is a program, and may raise anything
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        return None

    @cached_property
    def calls(self) -> calls.CallFormat | None:
        """None if it is unknown."""
        if self.reasoning == ANALYSIS:
            return CALL_FORMATS["harmony"]
        turns = self._turns_with_a_call()
        for candidate in self._named_calls or CALL_FORMATS.values():
            options = ParseOptions(self.reasoning, candidate, {_NAME: _PARAMETERS})
            for turn in turns:
                if candidate.sign in turn and TagParser(options).read(turn).calls == [make_call(_NAME, _ARGUMENTS)]:
                    return candidate
        if self._named_calls:
            return self._named_calls[0]
        # Some templates only ask for the format, and leave earlier calls to the content.
        asked = self.render(tools=_TOOLS) or ""
        return CALL_FORMATS["hermes"] if '<tool_call>\n{"name"' in asked and '"arguments"' in asked else None

    def _turns_with_a_call(self) -> list[str]:
        """As the template renders them. Templates differ in the forms that they take."""
        turns = []
        for content in ("", None):
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
                call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
                text = self.render(
                    [*_ASKED, {"role": "assistant", "content": content, "tool_calls": [call]}], tools=_TOOLS
                )
                if text is not None:
                    turns.append(text.rpartition(_QUESTION)[2].lstrip().removeprefix(self._header))
        return turns

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in (self.render(tools=_TOOLS, add_generation_prompt=True) or "")

    @cached_property
    def _header(self) -> str:
        """What stands between a user's text and the model's turn."""
        header = (self.render(add_generation_prompt=True) or "").partition(_QUESTION)[2]
        return header.partition(self.reasoning.opener)[0].partition(self.reasoning.closer)[0].strip()

    def position(self, prompt: list[int], *, prefilled: bool) -> tuple[bool, bool]:
        """Whether the prompt ends inside the reasoning, and whether the reply continues a text of the prompt's.

        Only a `prefilled` prompt may have more of the turn than the template's opening.
        """
        opener, closer, *_ = self.reasoning
        text = self._tokenizer.decode(prompt if prefilled else prompt[-64:], clean_up_tokenization_spaces=False)
        if text.rstrip().endswith(opener):
            return True, False
        if text.rstrip().endswith(closer) and self.reasoning != ANALYSIS:
            return False, False
        turn = self._last_turn(text) if prefilled else ""
        if self.reasoning == ANALYSIS:
            message = turn.rpartition(closer)[2]
            return f"{CHANNEL}analysis" in message and MESSAGE in message, MESSAGE in message
        opened = turn.rfind(opener) > turn.rfind(closer) or (self._always_reasons and not turn.strip())
        return opened, bool(turn.strip())

    def _last_turn(self, text: str) -> str:
        """After a tool's result there may be no header, but an EOS has ended the model's turn before it."""
        ends = [
            text.rfind(mark) + len(mark) for mark in (self._header, self._tokenizer.eos_token) if mark and mark in text
        ]
        return text[max(ends, default=0) :]


_cached_dialect = lru_cache(maxsize=8)(Dialect)
