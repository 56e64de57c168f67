"""How large a reply will be, as far as its request tells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

# Bytes of JSON, about.
_TOKEN, _LOGPROB, _ID, _EXPERT, _NUMBER = 32, 32, 7, 4, 20
_OPEN_ENDED = 4096  # what a completion without `max_new_tokens` counts as


class RequestSize:
    """The most that any prompt of a request asks for. Values of a wrong type are left to the engine."""

    def __init__(self, sampling: Iterable[Any]) -> None:
        self._sampling = [options for options in sampling if isinstance(options, Mapping)]
        self.n = max(self._largest("n"), 1)
        self.top_logprobs = self._largest("top_logprobs_num")
        lists = [ids for ids in self._given("token_ids_logprob") if isinstance(ids, list)]
        self.chosen_logprobs = max((_longest(ids) for ids in lists), default=0)

    def adapters(self) -> set[str]:
        return {name for name in self._values("lora_path") if isinstance(name, str)}

    def reply_bytes(self, prompts: int, prompt_tokens: int, stats: Mapping[str, Any]) -> int:
        """Details count for each token that is allowed. Tokens count only where they are sure to be drawn, because a
        generous `max_new_tokens` is no sign of a long reply."""
        context = stats["context_length"]
        is_bounded = any(isinstance(each, int) for each in self._values("max_new_tokens"))
        allowed = min(self._largest("max_new_tokens") if is_bounded else _OPEN_ENDED, context)
        sure = allowed if self._any("ignore_eos") else min(self._largest("min_new_tokens"), allowed)
        logprobs = (self.top_logprobs + self.chosen_logprobs) * _LOGPROB
        completion = sure * _TOKEN + allowed * (logprobs + self._candidates(stats["vocab_size"]) * _ID)

        prompt_tokens, scored = min(prompt_tokens, prompts * context), 0
        starts = [start for start in self._values("logprob_start_len") if isinstance(start, int) and start >= 0]
        if starts:
            scored = max(prompt_tokens - prompts * min(starts), 0) * (_TOKEN + logprobs)
        size = prompts * completion + scored
        if self._any("stream") and not self._any("incremental") and not self._any("coalesce"):
            size *= max((allowed if logprobs else sure) // max(self._largest("stream_interval"), 1) // 2, 1)
        if self._any("return_routed_experts"):
            rows = max(prompt_tokens - prompts * self._largest("routed_experts_start_len"), 0) + prompts * allowed
            size += rows * stats.get("routed_experts_per_token", 0) * _EXPERT
        if self._any("rows_have_prompts"):  # the reply has each once, but the batch has it in each row
            size += prompt_tokens * _ID
        if self._any("pooled"):
            size += prompts * stats.get("pooled_size", 0) * _NUMBER
        return int(self.n * size)

    def _candidates(self, vocab_size: int) -> int:
        """Of one token. Nothing tells how many top-p or min-p will leave, and it is often few."""
        if not self._any("return_candidates"):
            return 0
        narrows = [0 < p < 1 for name in ("top_p", "min_p") for p in self._values(name) if isinstance(p, float)]
        if any(narrows) or 0 in self._values("temperature"):
            return 1
        return min(self._largest("top_k") or vocab_size, vocab_size)

    def _given(self, name: str) -> list[Any]:
        return [options[name] for options in self._sampling if name in options]

    def _values(self, name: str) -> list[Any]:
        """An option is one value, or a list with one for each prompt. That of `max_new_tokens` may hold lists."""
        values = self._given(name)
        for _ in range(2):
            values = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return values

    def _largest(self, name: str) -> int:
        return max([0, *(each for each in self._values(name) if isinstance(each, int))])

    def _any(self, name: str) -> bool:
        return any(each is True for each in self._values(name))


def _longest(ids: list[Any]) -> int:
    """Of a list of ids, or of a list of those."""
    return max([len(each) for each in ids if isinstance(each, list)] or [len(ids)])


def count_tokens(prompts: list[Any]) -> int:
    """A low estimate, for prompts that have not been tokenised. Chats count as nothing."""
    lengths = (len(each) // 4 if isinstance(each, str) else len(each) for each in prompts if _is_plain(each))
    return sum(lengths)


def _is_plain(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int))
