"""Tells TRL which completions are finished, for `mask_truncated_completions` and the `completions/` metrics.

TRL takes no finish reason. It asks whether the last id is among the trainer's EOS ids or is the pad id, which is wrong
for a stop string, for other stop ids, and for a completion that is cut just after a pad id. So in those cases the last
id is an int that answers this question rightly. Nothing is appended, and reward functions get plain ints.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rollout import Rollouts

_ANY_STOP = -1  # among the trainer's EOS ids, and no token's


class _Stopped(int):
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (_ANY_STOP, int(self))


class _Truncated(int):
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Truncated) and int(self) == int(other)


def eos_ids(trainer: Any) -> list[int]:
    return [token for token in getattr(trainer, "eos_token_ids", ()) if token not in (None, _ANY_STOP)]


def completions_for(trainer: Any, batch: Rollouts) -> list[list[int]]:
    if not hasattr(trainer, "eos_token_ids"):  # such a trainer never asks
        return batch.completion_ids
    rewards = getattr(trainer, "_calculate_rewards", None)
    if rewards is not None and getattr(rewards, "func", None) is not _with_plain_ids:
        trainer._calculate_rewards = partial(_with_plain_ids, rewards)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    taken_for_ends = {*eos_ids(trainer), tokenizer.pad_token_id}
    completions = []
    for (*ids, last), reason in zip(batch.completion_ids, batch.finish_reasons, strict=True):
        if reason == "stop" and last not in taken_for_ends:
            trainer.eos_token_ids = [*eos_ids(trainer), _ANY_STOP]  # a new list: the old one may be the model's
            last = _Stopped(last)
        elif reason != "stop" and last in taken_for_ends:
            last = _Truncated(last)
        completions.append([*ids, last])
    return completions


def _with_plain_ids(
    calculate_rewards: Callable[..., Any], inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
) -> Any:
    return calculate_rewards(inputs, prompts, completions, [list(map(int, ids)) for ids in completion_ids_list])
