"""A step that has been launched, and how its result is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from rollout.common.request import Ints, PromptLogprobs, Sample
from rollout.common.step import RECENT, StepPlan, StepResult
from rollout.errors import SampleError
from rollout.sampling.details import PendingDetails


@dataclass
class PendingStep:
    plan: StepPlan
    progress: Tensor = field(init=False)  # the host's copy of RowTables.progress
    done: torch.cuda.Event | None = None
    details: list[tuple[list[int], PendingDetails]] = field(default_factory=list)  # with their draws
    scores: list[tuple[Sample, PromptLogprobs, int, PendingDetails]] = field(default_factory=list)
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
        for draws, pending in self.details:
            result.details.update(zip(draws, pending.result(), strict=True))
        for sample, scores, offset, pending in self.scores:
            details = pending.result()
            result.scores.append((scores, offset, details))
            if np.isnan([entry.logprob for entry in details]).any():
                result.errors.append((sample, _not_finite("the logits", sample)))
        return result


def _not_finite(what: str, sample: Sample) -> SampleError:
    return SampleError(f"there is NaN or infinity in {what} of sample {sample.index}; float16 can overflow")
