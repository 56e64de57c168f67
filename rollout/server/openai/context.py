"""A request that is too long, in the words by which agent libraries know to shorten their history."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rollout.errors import ContextLengthError
from rollout.server.openai.host import Host


def check_length(service: Host, prompts: Sequence[object]) -> None:
    """Of those that are token ids, before anything walks them."""
    context = service.engine.stats()["context_length"]
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, list) and len(prompt) > context:
            with openai_wording(service, [prompt]):
                excess = f"it has {len(prompt)} tokens, more than the context length of {context}"
                raise ContextLengthError(f"prompt {index}: {excess}")


@contextmanager
def openai_wording(service: Host, prompts: Sequence[list[int]] = (), max_tokens: int | None = None) -> Iterator[None]:
    try:
        yield
    except ContextLengthError as error:
        if isinstance(error, _WordedError):
            raise
        context = service.engine.stats()["context_length"]
        prompt_tokens = max(map(len, prompts), default=0)
        total = prompt_tokens + (max_tokens or 0)
        if prompt_tokens >= context:
            excess = f"your messages resulted in {prompt_tokens} tokens"
        elif max_tokens and total > context:
            excess = f"you requested {total} tokens ({prompt_tokens} in the messages, {max_tokens} in the completion)"
        else:  # a text far too long to count, or images
            excess = "your request needs more"
        raise _WordedError(
            f"This model's maximum context length is {context} tokens. However, {excess}. "
            f"Please reduce the length of the messages or completion. ({error})"
        ) from None


class _WordedError(ContextLengthError):
    pass
