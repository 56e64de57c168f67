"""Stop patterns, compiled. The process of `rollout.common.sandbox` imports this, so it stays light."""

from __future__ import annotations

from collections.abc import Sequence

import regex


def compile_patterns(sources: Sequence[str]) -> list[regex.Pattern[str]]:
    patterns = []
    for source in sources:
        try:
            pattern = regex.compile(source, cache_pattern=False)
        except (regex.error, RecursionError, OverflowError, KeyError) as error:  # KeyError: flags that clash
            raise ValueError(f"stop_regex {source!r:.200} is not a valid regular expression: {error}") from None
        if pattern.match(""):
            raise ValueError(f"stop_regex {source!r:.200} matches the empty text, so every sample would stop at once")
        patterns.append(pattern)
    return patterns
