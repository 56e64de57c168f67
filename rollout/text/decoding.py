"""Text that grows token by token, and the stop strings that end it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

import regex

from rollout.params import SamplingParams
from rollout.text.tokenizer import UNFINISHED, Tokenizer
from rollout.types import Sample

_SEARCH_SECONDS = 2  # a pattern that backtracks without end would hold up every other request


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
        self.text = self._settled + added.rstrip(UNFINISHED)
        if added and not added.endswith(UNFINISHED):
            self._settled, self._context, self._open = self.text, self._open, []
            self._context_length = len(self._tokenizer.decode(self._context, self._params))


class StopWatcher:
    """Looks for a sample's stop strings and patterns, in its text with the special tokens left in."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self._params = params
        self._growing = GrowingText(tokenizer, None)
        self._stops = [(stop, regex.compile(regex.escape(stop))) for stop in params.stop]
        self._stops += [(source, regex.compile(source)) for source in params.stop_regex]
        self._safe = 0  # no match can start before here; after a match, where the text ends
        self._tokens: list[int] = []
        self._ends = [0]  # the text's length after each number of tokens

        # The text as the caller sees it, which is decoded only as far as someone asks.
        self._shown = GrowingText(tokenizer, params)
        self._shown_tokens = self._shown_before_last = 0

    def accept(self, token: int, may_stop: bool) -> str | None:
        try:
            return self._accept(token, may_stop)
        except TimeoutError:
            raise ValueError(f"stop_regex took over {_SEARCH_SECONDS} s on one token; simplify it") from None

    def _accept(self, token: int, may_stop: bool) -> str | None:
        self._growing.extend([token])
        text, start = self._growing.text, self._safe
        self._tokens.append(token)
        self._ends.append(len(text))
        matches = ((p.search(text, start, timeout=_SEARCH_SECONDS), stop) for stop, p in self._stops)
        found = [(match.start(), match.end(), stop) for match, stop in matches if match]
        if found and may_stop:
            begin, end, stop = min(found)
            self._safe = end if self._params.no_stop_trim else begin
            return stop
        # A match that came too early is passed over.
        self._safe = self._first_partial(text, start, len(text))
        if self._params.stop_regex and start < len(text):
            # Word boundaries and lookaheads take the end of the text for final, so one character stays in doubt.
            self._safe = min(self._safe, self._first_partial(text, start, len(text) - 1))
        return None

    def _first_partial(self, text: str, start: int, end: int) -> int:
        searches = (p.finditer(text, start, end, partial=True, timeout=_SEARCH_SECONDS) for _, p in self._stops)
        return min((match.start() for matches in searches for match in matches if match.partial), default=end)

    @property
    def settled(self) -> str:
        count = bisect_left(self._ends, self._safe)  # the last of these tokens may reach past the safe place
        if count > self._shown_tokens:
            self._shown.extend(self._tokens[self._shown_tokens : count - 1])
            self._shown_tokens, self._shown_before_last = count, len(self._shown.text)
            self._shown.extend([self._tokens[count - 1]])
        excess = self._ends[count] - self._safe
        return self._shown.text[: max(self._shown_before_last, len(self._shown.text) - excess)]


def final_text(tokenizer: Tokenizer, sample: Sample) -> str:
    """A finished sample's text. Only the text is trimmed of its stop; the ids keep it."""
    assert sample.finish is not None
    params, matched = sample.prompt.params, sample.finish.matched
    if isinstance(matched, str):
        assert sample.stop_text is not None
        return sample.stop_text.settled
    return tokenizer.decode(sample.ids if matched is None or params.no_stop_trim else sample.ids[:-1], params)
