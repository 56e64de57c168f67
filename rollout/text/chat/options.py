"""`chat_template_kwargs`, as far as they can be checked without the template."""

from __future__ import annotations

from typing import Any

from rollout.common import checks
from rollout.text.chat.tools import Json
from rollout.text.plain import Copier, from_json, is_null, without_none

# `apply_chat_template` would take these, and pass over them when it gives text.
_ENCODING = (
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
    "add_special_tokens",
)


def read_options(given: Any) -> Json:
    """Without those that are null."""
    given = from_json("chat_template_kwargs", given)
    if is_null(given):
        return {}
    copied = Copier("chat_template_kwargs").copy(checks.mapping("chat_template_kwargs", given))
    options = without_none(copied)
    for name in _ENCODING:
        if options.pop(name, None):
            raise ValueError(f"chat_template_kwargs cannot hold {name}: the engine tokenises the whole prompt itself")
    for name in ("tools", "messages", "conversation"):
        if name in options:
            raise ValueError(f"chat_template_kwargs cannot hold {name}, which is an argument of its own")
    for name in ("add_generation_prompt", "sanitize_control_tokens"):
        checks.flag(name, options.get(name, False))
    return options
