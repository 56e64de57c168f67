"""Which actor has computed the beginning of a prompt. A wrong answer costs only a prefill."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

_REMEMBERED = 1 << 16


def prefixes(prompt: Any) -> list[int]:
    """A hash of each beginning, by token, character or message. The last is of the whole."""
    if not isinstance(prompt, Sequence):
        return []
    return list(accumulate(map(hash, map(repr, prompt)), lambda before, item: hash((before, item))))


class Homes:
    """Only whole prompts are remembered, so a system prompt that all have in common draws none to one actor."""

    def __init__(self) -> None:
        self._places: OrderedDict[int, int] = OrderedDict()

    def find(self, hashes: list[int]) -> int | None:
        """The place of the latest turn that this prompt continues."""
        return next((self._places[each] for each in reversed(hashes[:-1]) if each in self._places), None)

    def note(self, hashes: list[int], place: int) -> None:
        for whole in hashes[-1:]:
            self._places[whole] = place
            self._places.move_to_end(whole)
        if len(self._places) > _REMEMBERED:
            self._places.popitem(last=False)
