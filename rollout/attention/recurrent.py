"""What recurrent layers need to know of a step: where each row's state is, and which tokens continue it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.common.step import BatchLimits, StatePlan, StepPlan
from rollout.kernels.sequences import Sequences
from rollout.memory import Region
from rollout.memory.staging import upload, upload_into

_PROGRAMS = 32  # that share the prompts in a graph, which cannot know how many there are


class Recurrence:
    sequences: Sequences  # of the step that was last prepared

    def __init__(
        self, parts: Sequence[Tensor], limits: BatchLimits, rows: int, region: Region, batch_invariant: bool
    ) -> None:
        """`rows` are those of the device's tables."""
        self.parts = parts  # of all layers' states, each [slots, ...]
        self._limits = limits
        self._batch_invariant = batch_invariant
        self._slots = region.take((rows, 1 + limits.row_pages), torch.int32)
        self._listed = region.take((1 + limits.rows, 2), torch.int32)

    def admit(self, plan: StatePlan) -> None:
        if len(plan.rows):
            device = self._slots.device
            self._slots[upload(plan.rows, device)] = upload(plan.slots, device, np.int32)

    def prepare(self, plan: StepPlan, graph_size: int | None) -> None:
        """As an attention back end's."""
        decoding = 0 if self._batch_invariant else plan.decoding
        spans = np.stack([plan.counts.cumsum() - plan.counts, plan.counts], axis=1)[decoding:]
        listed = np.concatenate([[[len(spans), decoding]], spans]).astype(np.int32)
        upload_into(self._listed[: len(listed)], listed)
        programs = len(spans)
        if graph_size is not None:
            most = min(graph_size, self._limits.rows)
            if self._batch_invariant:
                programs = most
            else:
                decoding, programs = most, min(most, _PROGRAMS) if programs else 0
        self.sequences = Sequences(
            self._slots, self._limits.page_size, decoding, spans.tolist(), self._listed, programs, self._batch_invariant
        )
