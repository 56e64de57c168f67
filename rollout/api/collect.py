"""From a finished request to `Rollouts`, to the logprobs that it scored, or to its scores or embeddings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from rollout.api.intake import Intake
from rollout.common import details
from rollout.common.lazy import Deferred
from rollout.common.request import Request, Sample
from rollout.errors import AbortedError
from rollout.results import Rollouts
from rollout.text.decoding import final_text


def collect(samples: Sequence[Sample], intake: Intake, pad_token_id: int) -> Rollouts:
    tokenizer = intake.tokenizer
    origins = [sample.prompt.origin for sample in samples if sample.prompt.origin]
    prompts = {prompt: prompt.ids.tolist() for prompt in {sample.prompt for sample in samples}}
    batch = Rollouts(
        prompt_ids=[prompts[sample.prompt].copy() for sample in samples],
        completion_ids=[sample.ids.copy() for sample in samples],  # the texts are decoded later, from the originals
        logprobs=[sample.logprobs for sample in samples],
        weight_versions=[sample.token_versions(0, len(sample.ids)) for sample in samples],
        seeds=[sample.seed for sample in samples],
        finish_reasons=[sample.finish.reason for sample in samples if sample.finish],
        prompt_indices=[index for index, _ in origins],
        pad_token_id=pad_token_id,
        _decode=None if tokenizer is None else [partial(final_text, tokenizer, sample) for sample in samples],
    )
    aborted = batch.aborted_rows
    if aborted:
        batch.remainders, asked = [None] * len(samples), [samples[row].prompt.params for row in aborted]
        # The caller may go on to change its lists and images. A processor and its state are meant to be shared.
        copied = {id(own): own for p in asked for own in (p.custom_logit_processor, *p.custom_params.values())}
        for row in aborted:
            batch.remainders[row] = {**deepcopy(origins[row][1], copied), "max_new_tokens": samples[row].max_new_tokens}
    if samples:
        params = samples[0].prompt.params

        packed = [sample.details for sample in samples]

        def column(asked: object, read: Callable[[bytes], Any]) -> Any:
            return Deferred(lambda: [[*map(read, row)] for row in packed]) if asked else None

        batch.top_logprobs = column(params.top_logprobs_num, lambda each: dict(details.top(each)))
        batch.token_ids_logprobs = column(params.token_ids_logprob, lambda each: dict(details.chosen(each)))
        batch.entropies = column(params.return_entropy, details.entropy)
        batch.candidates = column(params.return_candidates, details.candidates)
        if params.return_routed_experts:
            batch.routed_experts = [*map(intake.routed_experts, samples)]
    return batch


def collect_scores(request: Request, with_top: bool) -> Any:
    _check_whole(request)
    rows = [sample.prompt.scores.details for sample in request.samples if sample.prompt.scores is not None]
    logprobs = [[*map(details.logprob, row)] for row in rows]
    return (logprobs, [[dict(details.top(each)) for each in row] for row in rows]) if with_top else logprobs


def collect_pooled(request: Request, task: str, normalize: bool) -> list[Any]:
    _check_whole(request)
    rows = [sample.pooled or [] for sample in request.samples]
    if task == "score":
        return [row[0] if len(row) == 1 else row for row in rows]
    if not normalize or not rows:
        return rows
    values = np.array(rows)
    return list((values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)).tolist())


def _check_whole(request: Request) -> None:
    if any(sample.finish and sample.finish.reason == "abort" for sample in request.samples):
        raise AbortedError("scoring was aborted before it had finished; repeat the call")
