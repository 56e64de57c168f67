"""From the aborted rows of a batch to a request that goes on with them."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout.api.intake import Intake, blame
from rollout.common import checks, details
from rollout.common.modalities import MEDIA_ARGUMENTS, media_of
from rollout.common.request import Request, Sample
from rollout.common.sampling_params import SamplingParams
from rollout.results import Rollouts

_KEYS = {"max_new_tokens", "sampling", "lora_path", "image_data"}  # and the other media, if the model reads them


def continuing_request(intake: Intake, batch: Rollouts, finish_groups: Any, rid: Any) -> Request:
    """Its samples are the batch's aborted rows, in order."""
    intake.need_generation()
    request, attachments = Request(), intake.attachments()
    names = () if rid is None else (rid,)
    for first, *others in batch.aborted_groups:
        with blame(batch.prompt_indices[first]):
            call = _remainder(batch, first)
            ids = intake.token_ids("the prompt", batch.prompt_ids[first])
            params = SamplingParams.parse(checks.mapping("sampling", call["sampling"]), intake.vocab_size)
            prompt = intake.prompt(attachments.attach(ids, call["lora_path"], media_of(call)), params, names)
            prompt.origin = batch.prompt_indices[first], call
            for row in (first, *others):
                budget = _remainder(batch, row)["max_new_tokens"]
                seed = checks.integer("a seed", batch.seeds[row], 0)
                [sample] = intake.add_samples(request, prompt, [checks.integer("max_new_tokens", budget, 0)], seed)
                _restore(sample, batch, row, intake)
    request.count_groups(intake.enough_groups(finish_groups))
    return request


def _remainder(batch: Rollouts, row: int) -> Mapping[str, Any]:
    remainder = None if batch.remainders is None else batch.remainders[row]
    if not isinstance(remainder, Mapping) or not _KEYS <= remainder.keys() <= {*_KEYS, *MEDIA_ARGUMENTS.values()}:
        raise ValueError(f"row {row} was aborted, but the batch's remainders do not say how it was to go on")
    return remainder


def _restore(sample: Sample, batch: Rollouts, row: int, intake: Intake) -> None:
    """As it was when it was aborted. Its grammar and its stop strings get there by seeing its tokens again."""
    ids = intake.token_ids("the completion", batch.completion_ids[row]).tolist()
    logprobs = checks.listing("its logprobs", batch.logprobs[row], len(ids))
    if ids and len(ids) >= sample.max_new_tokens:
        raise ValueError(f"row {row} has {len(ids)} tokens, which leave nothing of its {sample.max_new_tokens}")
    versions = checks.listing("its weight_versions", batch.weight_versions[row], len(ids))
    for token, logprob, version in zip(ids, logprobs, versions, strict=True):
        sample.use_version(version)
        outcome = {} if sample.grammar is None else sample.grammar.advance([sample.grammar], [token])
        if error := outcome.get(0):
            raise error
        if sample.accept(token, logprob) is not None or outcome:
            raise ValueError(f"row {row} has stopped at its token {len(sample.ids) - 1}, so it was not aborted")

    def column(values: list[list[Any]] | None) -> list[Any]:
        return [None] * len(ids) if values is None else checks.listing("a column", values[row], len(ids))

    columns = map(column, (batch.top_logprobs, batch.token_ids_logprobs, batch.entropies, batch.candidates))
    for logprob, top, chosen, entropy, candidates in zip(logprobs, *columns, strict=True):
        try:
            pairs = (top or {}).items(), (chosen or {}).items()
            sample.details.append(details.pack(logprob, *pairs, entropy or 0.0, candidates or ()))
        except (struct.error, OverflowError) as error:
            raise ValueError(f"row {row} has logprobs, entropies or candidates that no engine gave: {error}") from None
    if ids and sample.routes is not None and batch.routed_experts is not None:
        routes = np.asarray(batch.routed_experts[row], np.int16)
        none = intake.routed_experts(sample)
        assert none is not None
        if routes.shape != (shape := (len(sample.tokens()) - 1, *none.shape[1:])):
            raise ValueError(f"the routed_experts of row {row} have the shape {routes.shape}, not {shape}")
        sample.routes.extend(0, routes)
