"""Markers that are special tokens must be decoded, and the other special tokens come with them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=8)
def special_names(tokenizer: Any) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


class SpecialFilter:
    """Takes special tokens out of one reply. The ids tell them from text that only spells one, like HTML's <s>."""

    def __init__(self, hidden: Mapping[int, str]) -> None:
        self._hidden = hidden
        self._drawn: deque[str] = deque()  # those that the text has not reached yet
        self._held = ""

    def read(self, text: str, ids: Iterable[int], last: bool) -> str:
        self._drawn.extend(self._hidden[token] for token in ids if token in self._hidden)
        text = self._held + text
        start, shown = 0, []
        while self._drawn and (found := text.find(self._drawn[0], start)) >= 0:
            shown.append(text[start:found])
            start = found + len(self._drawn.popleft())
        # A stop string can hold back the end of a token's text.
        end = len(text) if last or not self._drawn else max(start, len(text) - len(self._drawn[0]))
        self._held = text[end:]
        return "".join([*shown, text[start:end]])
