"""A tokenizer's chat template with its options, applied to chats that are fitted to it."""

from __future__ import annotations

import difflib
import logging
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

from rollout.text.chat.fitting import Fitter
from rollout.text.chat.messages import read_chat, with_media
from rollout.text.chat.options import read_options
from rollout.text.chat.rewrites import Chat
from rollout.text.chat.tools import Json, read_tools
from rollout.text.template import template_source, template_variables

logger = logging.getLogger("rollout")

# Arguments of `apply_chat_template` that are no variables of the template.
_ARGUMENTS = ("chat_template", "add_generation_prompt", "continue_final_message", "sanitize_control_tokens")
# Trainers and clients send these to every model, whether or not it reasons.
_REASONING_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort", "preserve_thinking", "clear_thinking")
_CACHED_FITTERS = 64
_formatters: weakref.WeakKeyDictionary[Any, Formatter] = weakref.WeakKeyDictionary()  # of `normalize_chat`


class Formatter:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._fitters: dict[tuple[str | None, str], Fitter] = {}

    def fit(self, chat: Chat, options: Json) -> Chat:
        # The template is looked up each time, since its owner may replace it.
        source = template_source(self._tokenizer, options.get("chat_template"), chat.tools)
        key = source, repr(options)
        fitter = self._fitters.get(key)
        if fitter is None:
            if source is not None:
                _check_variables(options, source, self._tokenizer)
            if len(self._fitters) >= _CACHED_FITTERS:
                self._fitters.clear()
            fixed = options if source is None else {**options, "chat_template": source}
            fitter = self._fitters[key] = Fitter(partial(self.render, options=fixed), source)
        return fitter.fit(chat)

    def render(self, chat: Chat, options: Json) -> str:
        options = {name: value for name, value in options.items() if name != "sanitize_control_tokens"}
        return str(apply_template(self._tokenizer, chat, options, tokenize=False))

    def encodes_itself(self, options: Json) -> bool:
        """Whether the ids of a chat are other than those of its text, where control tokens look like any word."""
        default = getattr(self._tokenizer, "sanitize_control_tokens", False)
        in_code = not options.get("chat_template") and not getattr(self._tokenizer, "chat_template", None)
        return bool(options.get("sanitize_control_tokens", default)) or in_code


def apply_template(tokenizer: Any, chat: Chat, options: Json, **how: bool) -> Any:
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return tokenizer.apply_chat_template(chat.messages, tools=chat.tools, **how, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template failed: {error!s:.500}") from error


def _check_variables(options: Mapping[str, Any], source: str, tokenizer: Any) -> None:
    if options.get("sanitize_control_tokens") and not hasattr(tokenizer, "sanitize_control_tokens"):
        raise ValueError("sanitize_control_tokens needs a newer transformers")
    for name in options:
        if name in _ARGUMENTS or name in template_variables(source):
            continue
        if name in _REASONING_SWITCHES:
            logger.warning("chat_template_kwargs has %s, which this model's chat template does not read", name)
            continue
        close = difflib.get_close_matches(str(name), sorted(template_variables(source)), n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"chat_template_kwargs has {name!r:.80}, which the chat template does not read{hint}")


def normalize_chat(
    tokenizer: Any, messages: Any, tools: Any = None, chat_template_kwargs: Any = None
) -> tuple[list[Json], list[Json] | None]:
    """New messages and tools, as the engine would give them to this tokenizer's or processor's chat template."""
    read, media = read_chat(messages)
    chat = _formatter_of(tokenizer).fit(Chat(read, read_tools(tools)), read_options(chat_template_kwargs))
    return with_media(chat.messages, media), chat.tools


def _formatter_of(tokenizer: Any) -> Formatter:
    if tokenizer not in _formatters:
        _formatters[tokenizer] = Formatter(weakref.proxy(tokenizer))
    return _formatters[tokenizer]
