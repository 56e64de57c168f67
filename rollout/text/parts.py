"""A quick look at the prompts of a call, before any is read. The client takes it too."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from rollout.common import checks
from rollout.common.limits import MAX_SAMPLES
from rollout.common.modalities import media_of
from rollout.errors import ContextLengthError
from rollout.text.chat.messages import MAX_MESSAGES, is_chat
from rollout.text.plain import length


@contextmanager
def blame(index: int) -> Iterator[None]:
    """Name the prompt in any ValueError."""
    try:
        yield
    except ValueError as error:
        kind = ContextLengthError if isinstance(error, ContextLengthError) else ValueError
        raise kind(f"prompt {index}: {error}") from error.__cause__


def count_prompts(prompts: Any) -> int:
    if hasattr(prompts, "columns"):
        raise ValueError("prompts must be a list of prompts, not a table; give the column that holds them")
    if not checks.is_listing(prompts):
        raise ValueError(f"prompts must be a list of prompts, not {reprlib.repr(prompts)}; wrap a single one in []")
    if length(prompts) > MAX_SAMPLES:
        raise ValueError(f"the call has {length(prompts)} prompts, and the limit is {MAX_SAMPLES}")
    return len(prompts)


def may_hold_media(prompts: Any, arguments: Mapping[str, Any]) -> bool:
    """Reading or encoding media is too slow for an event loop."""
    if media_of(arguments):
        return True
    return checks.is_listing(prompts) and length(prompts) <= MAX_SAMPLES and any(map(_may_have_parts, prompts))


def _may_have_parts(prompt: Any) -> bool:
    return is_chat(prompt) and not all(map(_is_only_text, islice(prompt, MAX_MESSAGES)))


def _is_only_text(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("content"), str | None)
