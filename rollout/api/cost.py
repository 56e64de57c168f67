"""What a call will cost, told before it is spent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

from rollout.common.limits import MAX_CALL_LOGPROBS, MAX_CALL_TOKENS
from rollout.common.modalities import MEDIA_ARGUMENTS
from rollout.common.request import Request
from rollout.common.sampling_params import CONSTRAINTS, SamplingParams
from rollout.text.media.sources import DATA_KEYS

_LIKELY_TOKENS = 1024  # that a sample is taken to draw, if it may. A budget is often just what the context leaves
_LIGHT_VALUES = 20_000  # token ids, characters or logprobs that take a few milliseconds
_VALUES_PER_SAMPLE = 20
_SLOW_OPTIONS = frozenset({*CONSTRAINTS, "stop_regex", *MEDIA_ARGUMENTS.values(), *chain(*DATA_KEYS.values())})


def check_result_size(request: Request, vocab_size: int) -> None:
    tokens = logprobs = 0
    for (prompt, budget), count in Counter((s.prompt, s.max_new_tokens) for s in request.samples).items():
        params = prompt.params
        drawn = min(budget, max(_LIKELY_TOKENS, prompt.params.min_new_tokens))
        scored = 0 if prompt.scores is None else len(prompt.ids) - prompt.scores.start
        tokens += count * (len(prompt.ids) + drawn)
        logprobs += count * (scored + drawn) * (params.top_logprobs_num + len(params.token_ids_logprob))
        logprobs += count * drawn * _candidates(params, vocab_size)
    if tokens > MAX_CALL_TOKENS:
        raise ValueError(f"the call's samples would have more than the limit of {MAX_CALL_TOKENS} tokens: divide it")
    if logprobs > MAX_CALL_LOGPROBS:
        raise ValueError(
            f"the call would return {logprobs} top logprobs, chosen logprobs and candidates, and the limit is "
            f"{MAX_CALL_LOGPROBS}: ask for fewer, or divide it"
        )


def _candidates(params: SamplingParams, vocab_size: int) -> int:
    """For each token, as far as that is known beforehand."""
    if not params.return_candidates:
        return 0
    if params.temperature == 0 or params.top_p < 1 or params.min_p or params.constraint:
        return 1
    return params.top_k if params.top_k > 0 else vocab_size


def is_slow_to_read(*arguments: Any) -> bool:
    """Whether unchecked arguments would hold up an event loop. It looks at a bounded number of values."""
    left, pending = _LIGHT_VALUES, list(arguments)
    while pending and left >= 0:
        value = pending.pop()
        if isinstance(value, Mapping):
            left -= len(value)
            if left < 0 or any(value.get(name) is not None for name in _SLOW_OPTIONS):
                return True
            if isinstance(value.get("n"), int):
                left -= abs(value["n"]) * _VALUES_PER_SAMPLE
            pending += value.values()
        elif isinstance(value, str):
            left -= len(value) + _VALUES_PER_SAMPLE
        elif isinstance(value, list | tuple):
            left -= len(value) + _VALUES_PER_SAMPLE
            if left >= 0 and value and type(value[0]) is not int:
                pending += value
        elif not (value is None or isinstance(value, int | float) or callable(value)):
            return True  # an array, an image or a column
    return left < 0


def is_slow_to_build(request: Request) -> bool:
    """Likewise for the result of a request that has finished."""
    left = _LIGHT_VALUES - request.extra_logprobs
    for sample in request.samples:
        left -= _VALUES_PER_SAMPLE + len(sample.ids) + len(sample.prompt.ids) // 8
        if sample.prompt.scores is not None or sample.routes is not None or sample.pooled is not None or left < 0:
            return True
    return False
