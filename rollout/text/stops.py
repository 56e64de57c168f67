"""The stop strings and patterns that end a sample's text."""

from __future__ import annotations

import copy
import string
import time
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rollout.common.lazy import once
from rollout.common.request import Ints, StopFilter
from rollout.common.sampling_params import SamplingParams
from rollout.text.decoding import GrowingText
from rollout.text.tokenizer import UNFINISHED, Tokenizer

# A sample's patterns are searched on the engine's thread, where one that backtracks holds up every other request.
_SEARCH_SECONDS = 2
_SECONDS_PER_TOKEN = 0.02

Match = tuple[int, int, str]  # its start and end, and the string or pattern


def _classes_of_characters() -> NDArray[np.uint64]:
    """A bit for each ASCII code, and last for all other characters. A space has none: any token may bring one."""
    apart = [*string.punctuation, *(letter + letter.upper() for letter in string.ascii_lowercase), "\n", string.digits]
    classes = np.full(129, 1 << len(apart), np.uint64)
    for bit, characters in enumerate(apart):
        classes[[*characters.encode()]] = 1 << bit
    classes[ord(" ")] = 0
    return classes


_CLASSES = _classes_of_characters()


def _classes(text: str) -> NDArray[np.uint64]:
    return _CLASSES.take(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4"), mode="clip")


class StopFilters:
    """A token can complete a stop string only if it has the string's last character, or a part of one like it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._for_stops = lru_cache(maxsize=16)(self._make)

    def of(self, params: SamplingParams) -> StopFilter | None:
        return None if params.stop_regex else self._for_stops(params.stop)

    def _make(self, stops: tuple[str, ...]) -> StopFilter | None:
        last = "".join(stop[-1] for stop in stops)
        # A trailing UNFINISHED is held back until some later token.
        if " " in last or UNFINISHED in last or self._by_token is None:
            return None
        return StopFilter(self._by_token, int(np.bitwise_or.reduce(_classes(last))))

    @once
    def _by_token(self) -> NDArray[np.uint64] | None:
        texts = self._tokenizer.token_texts()
        if texts is None:
            return None
        lengths = np.array([len(text) + 1 for text in texts] + [1])
        return np.bitwise_or.reduceat(_classes(" ".join([*texts, " "])), lengths.cumsum() - lengths)


class StopWatcher:
    """Looks for a sample's stops, in its text with the special tokens left in."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, prompt_ids: Ints, filter: StopFilter | None
    ) -> None:
        self.filter = filter
        self._params = params
        self._growing = GrowingText(tokenizer, None, prompt_ids)
        self._safe = 0  # no match can start before here; after a match, where the text ends
        self._tokens: list[int] = []
        self._ends = [0]  # the text's length after each number of tokens; too short inside a run that was skipped
        self._open_strings: list[int] = []  # the places from which the rest of the text begins a stop string
        self._open_pattern = 0  # no pattern's match can start before here
        self._seconds: float = _SEARCH_SECONDS  # that the patterns have left

        # The text as the caller sees it, which is decoded only as far as someone asks.
        self._shown = GrowingText(tokenizer, params, prompt_ids)
        self._shown_tokens = self._shown_before_last = 0

    def skip(self, ids: list[int]) -> None:
        if len(ids) > len(self._tokens):
            self._skip(ids[len(self._tokens) :])

    def _skip(self, tokens: list[int]) -> None:
        """They are decoded at once, unless a stop string may begin inside them."""
        growing = copy.copy(self._growing)
        growing.extend(tokens)
        text, self._open_strings = growing.text, []
        self._find_strings(text, max(0, len(text) - self._params.longest_stop))
        if self._open_strings and len(tokens) > 1:
            self._skip(tokens[: len(tokens) // 2])
            self._skip(tokens[len(tokens) // 2 :])
            return
        self._growing = growing
        self._tokens += tokens
        self._ends += [self._ends[-1]] * (len(tokens) - 1) + [len(text)]
        self._safe = min([len(text), *self._open_strings])

    def accept(self, token: int, may_stop: bool) -> str | None:
        self._growing.extend([token])
        text, seen = self._growing.text, self._ends[-1]
        self._tokens.append(token)
        self._ends.append(len(text))
        found = self._find_strings(text, seen) + self._find_patterns(text)
        if found and may_stop:  # a match that comes too early is passed over
            start, end, stop = min(found)
            self._safe = end if self._params.no_stop_trim else start
            return stop
        self._safe = min([self._open_pattern, *self._open_strings])
        return None

    def _find_strings(self, text: str, seen: int) -> list[Match]:
        """Those that end after `seen`. A sorted list serves as a trie, so their number hardly matters."""
        strings, found, still_open = self._params.sorted_stops, [], []
        for start in (*self._open_strings, *range(seen, len(text))) if strings else ():
            for end in range(max(start, seen) + 1, len(text) + 1):
                piece = text[start:end]
                place = bisect_left(strings, piece)
                if place == len(strings) or not strings[place].startswith(piece):
                    break
                if strings[place] == piece:
                    found.append((start, end, piece))
            else:
                still_open.append(start)
        self._open_strings = still_open
        return found

    def _find_patterns(self, text: str) -> list[Match]:
        patterns, start = self._params.stop_patterns, self._open_pattern
        self._open_pattern = len(text)
        if not patterns:
            return []
        deadline = time.thread_time() + min(self._seconds + _SECONDS_PER_TOKEN, _SEARCH_SECONDS)

        def left() -> float:
            seconds = deadline - time.thread_time()
            if seconds <= 0:
                raise TimeoutError
            return seconds

        def partial_starts(end: int) -> Iterator[int]:
            yield end
            for pattern in patterns:
                matches = pattern.finditer(text, start, end, partial=True, timeout=left())
                yield from (match.start() for match in matches if match.partial)

        try:
            matches = [pattern.search(text, start, timeout=left()) for pattern in patterns]
            if start < len(text):
                # Word boundaries and lookaheads take the end of the text for final, so one character stays in doubt.
                self._open_pattern = min(*partial_starts(len(text)), *partial_starts(len(text) - 1))
        except (TimeoutError, MemoryError):
            raise ValueError(
                f"stop_regex took over {_SEARCH_SECONDS} s on one token, or over "
                f"{_SECONDS_PER_TOKEN * 1000:g} ms on each of many; simplify it"
            ) from None
        self._seconds = deadline - time.thread_time()
        return [(match.start(), match.end(), match.re.pattern) for match in matches if match]

    @property
    def settled(self) -> str:
        count = bisect_left(self._ends, self._safe)  # the last of these tokens may reach past the safe place
        if count > self._shown_tokens:
            self._shown.extend(self._tokens[self._shown_tokens : count - 1])
            self._shown_tokens, self._shown_before_last = count, len(self._shown.text)
            self._shown.extend([self._tokens[count - 1]])
        excess = self._ends[count] - self._safe
        return self._shown.text[: max(self._shown_before_last, len(self._shown.text) - excess)]
