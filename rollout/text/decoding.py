"""A completion's text, whole or token by token. It is what the completion adds to its prompt's text."""

from __future__ import annotations

from collections.abc import Sequence

from rollout.common.request import Ints, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.text.tokenizer import UNFINISHED, Tokenizer

_CONTEXT_TOKENS = 16  # of the prompt: enough to get past a template's special tokens


def _context(tokenizer: Tokenizer, params: SamplingParams | None, prompt_ids: Ints) -> tuple[list[int], int]:
    """The prompt's last whole characters, and their length. Without them, SentencePiece drops a leading space."""
    ids = prompt_ids[-_CONTEXT_TOKENS:].tolist()
    while (text := tokenizer.decode(ids, params)).endswith(UNFINISHED):
        ids.pop()
    return ids, len(text)


class GrowingText:
    """Decodes only the last few tokens each time. `text` never ends in part of a character."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams | None, prompt_ids: Ints) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._prompt_ids = prompt_ids
        self._settled = ""
        # A token's text can depend on the one before it, so the last settled tokens stay as context.
        self._context: list[int] | None = None
        self._context_length = 0
        self._open: list[int] = []
        self.text = ""

    def extend(self, tokens: Sequence[int]) -> None:
        if self._context is None:
            self._context, self._context_length = _context(self._tokenizer, self._params, self._prompt_ids)
        self._open = [*self._open, *tokens]  # not in place, so that a shallow copy goes its own way
        added = self._tokenizer.decode(self._context + self._open, self._params)[self._context_length :]
        self.text = self._settled + added.rstrip(UNFINISHED)
        if added and not added.endswith(UNFINISHED):
            self._settled, self._context, self._open = self.text, self._open, []
            self._context_length = len(self._tokenizer.decode(self._context, self._params))


def final_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """A finished sample's text. Only the text is trimmed of its stop; the ids keep it."""
    assert sample.finish is not None
    params, matched = sample.prompt.params, sample.finish.matched
    if isinstance(matched, str):
        assert sample.stop_text is not None
        return sample.stop_text.settled
    ids = sample.ids if matched is None or params.no_stop_trim else sample.ids[:-1]
    context, length = _context(tokenizer, params, sample.prompt.ids)
    return tokenizer.decode(context + ids, params)[length:]
