"""Text that grows token by token, and the stop strings that end it."""

from __future__ import annotations

from collections.abc import Sequence

import regex

from rollout.params import SamplingParams
from rollout.text.tokenizer import Tokenizer
from rollout.types import Sample

_UNFINISHED = "\ufffd"  # what part of a character decodes to


class GrowingText:
    """Decodes only the last few tokens each time. `text` never ends in part of a character."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams | None) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._settled = ""
        # A token's text can depend on the one before it, so the last settled tokens stay as context.
        self._context: list[int] = []
        self._context_length = 0
        self._open: list[int] = []
        self.text = ""

    def extend(self, tokens: Sequence[int]) -> None:
        self._open += tokens
        added = self._tokenizer.decode(self._context + self._open, self._params)[self._context_length :]
        self.text = self._settled + added.rstrip(_UNFINISHED)
        if added and not added.endswith(_UNFINISHED):
            self._settled, self._context, self._open = self.text, self._open, []
            self._context_length = len(self._tokenizer.decode(self._context, self._params))


class StopWatcher:
    """Looks for a sample's stop strings and patterns, in its text with the special tokens left in."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._growing = GrowingText(tokenizer, None)
        self._stops = [(stop, regex.compile(regex.escape(stop))) for stop in params.stop]
        self._stops += [(source, regex.compile(source)) for source in params.stop_regex]
        self._safe = 0  # no match can start before here; after a match, where the text ends

    def accept(self, token: int, may_stop: bool) -> str | None:
        self._growing.extend([token])
        text, start = self._growing.text, self._safe
        found = [(match.start(), match.end(), stop) for stop, p in self._stops if (match := p.search(text, start))]
        if found and may_stop:
            begin, end, stop = min(found)
            self._safe = end if self._params.no_stop_trim else begin
            return stop
        # A match that came too early is passed over.
        self._safe = min(self._first_partial(pattern, text, start) for _, pattern in self._stops)
        return None

    @staticmethod
    def _first_partial(pattern: regex.Pattern[str], text: str, start: int) -> int:
        partial = (match.start() for match in pattern.finditer(text, start, partial=True) if match.partial)
        return next(partial, len(text))

    @property
    def settled(self) -> str:
        text = self._growing.text[: self._safe]
        return self._tokenizer.strip_special(text) if self._params.skip_special_tokens else text


def final_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """A finished sample's text. Only the text is trimmed of its stop; the ids keep it."""
    assert sample.finish is not None
    params, matched = sample.prompt.params, sample.finish.matched
    if isinstance(matched, str):
        assert sample.stop_text is not None
        return sample.stop_text.settled
    return tokenizer.decode(sample.ids if matched is None or params.no_stop_trim else sample.ids[:-1], params)
