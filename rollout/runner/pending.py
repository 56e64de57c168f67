"""A step that has been launched, and how its result is read."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollout.errors import SampleError
from rollout.sampling.details import PendingDetails
from rollout.step import MAX_REPEATS, StepPlan, StepResult
from rollout.types import Sample, Scores


@dataclass
class PendingStep:
    plan: StepPlan
    progress: Tensor = field(init=False)  # the host's copy of RowTables.progress
    done: torch.cuda.Event | None = None
    details: list[tuple[list[int], PendingDetails]] = field(default_factory=list)  # with their draws
    scores: list[tuple[Sample, Scores, int, PendingDetails]] = field(default_factory=list)
    errors: list[tuple[Sample, Exception]] = field(default_factory=list)

    def result(self) -> StepResult:
        """Wait for the step."""
        if self.done is not None:
            self.done.synchronize()
        plan, progress = self.plan, self.progress.numpy()
        first, rows = plan.draw_positions, plan.draw_rows
        recent = (first[:, None] + np.arange(plan.repeats)) % MAX_REPEATS + 2
        result = StepResult(
            tokens=progress[recent, rows[:, None]],
            logprobs=progress[recent + MAX_REPEATS, rows[:, None]].view(np.float32),
            counts=np.maximum(progress[0, rows] - first, 0),
            status=progress[1, rows],
            errors=self.errors,
        )
        for draws, pending in self.details:
            result.details.update(zip(draws, pending.result(), strict=True))
        for sample, scores, offset, pending in self.scores:
            details = pending.result()
            result.scores.append((scores, offset, details))
            if np.isnan([entry.logprob for entry in details]).any():
                message = f"the logits of sample {sample.index} hold NaN or infinity; float16 can overflow"
                result.errors.append((sample, SampleError(message)))
        return result
