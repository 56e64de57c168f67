"""A step that has been launched, and how its result is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.common.request import Ints, PromptLogprobs, Sample
from rollout.common.step import RECENT, StepPlan, StepResult
from rollout.errors import SampleError
from rollout.sampling.details import PendingDetails


class DrawDetails(NamedTuple):
    draws: NDArray[np.intp]  # by line
    drawn: Tensor  # whether each line has given a token
    pending: PendingDetails
    raw: bool  # its logprobs take the place of the sampler's


class Scored(NamedTuple):
    """Some consecutive tokens of a prompt."""

    sample: Sample
    scores: PromptLogprobs
    offset: int  # in those
    length: int


@dataclass
class PendingStep:
    plan: StepPlan
    catch_up: Callable[[], None]  # as in `Runner.launch`
    progress: Tensor = field(init=False)  # the host's copy of RowTables.progress
    done: torch.cuda.Event | None = None
    details: list[DrawDetails] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    scores: list[PendingDetails] = field(default_factory=list)  # of all those tokens, in blocks
    pooled: tuple[list[Sample], Tensor] | None = None  # on the host, as are the routes
    routes: Tensor | None = None  # [layers, tokens, K]
    spoiled: bool = False
    failure: Exception | None = None
    errors: list[tuple[Sample, Exception]] = field(default_factory=list)

    def result(self, lengths: Ints) -> StepResult:
        """Wait for the step. `lengths` are the rows' after the step before, and are brought up to date."""
        if self.done is not None:
            self.done.synchronize()
        plan, progress = self.plan, self.progress.numpy()
        first, rows = plan.draw_positions, plan.draw_rows
        first[: plan.decoding] = lengths[rows[: plan.decoding]]
        lengths[:] = progress[0]
        recent = (first[:, None] + np.arange(plan.num_decode_steps * plan.width)) % RECENT + 2
        result = StepResult(
            tokens=progress[recent, rows[:, None]],
            logprobs=progress[recent + RECENT, rows[:, None]].view(np.float32),
            counts=np.maximum(progress[0, rows] - first, 0),
            status=progress[1, rows],
            routes=None if self.routes is None else self.routes.numpy().astype(np.int16).transpose(1, 0, 2),
            errors=self.errors,
            spoiled=self.spoiled,
            failure=self.failure,
        )
        if self.pooled is not None:
            samples, values = self.pooled
            result.pooled = list(zip(samples, values.tolist(), strict=True))
            for sample in compress(samples, (~values.isfinite().all(1)).tolist()):
                result.errors.append((sample, _not_finite("the result", sample)))
        for draws, drawn, pending, raw in self.details:
            details, logprobs, entries = pending.result(drawn.numpy())
            lines = zip(rows[draws].tolist(), details, entries.tolist(), strict=True)
            result.details.append(compress(lines, drawn.tolist()))
            if raw:
                result.logprobs[draws, 0] = logprobs
        if self.scores and self.failure is None:
            self._add_scores(result)
        return result

    def _add_scores(self, result: StepResult) -> None:
        blocks = [pending.result() for pending in self.scores]
        details = [each for block in blocks for each in block.details]
        broken, start = np.isnan(np.concatenate([block.logprobs for block in blocks])), 0
        for sample, scores, offset, length in self.scored:
            result.scores.append((scores, offset, details[start : start + length]))
            if broken[start : start + length].any():
                result.errors.append((sample, _not_finite("the logits", sample)))
            start += length


def _not_finite(what: str, sample: Sample) -> SampleError:
    return SampleError(f"there is NaN or infinity in {what} of sample {sample.index}; float16 can overflow")
