"""What recurrent layers need to know of a step: where each row's state is, and which tokens continue it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.common.step import BatchLimits, StatePlan, StepPlan
from rollout.kernels.gated_delta.reference import GatedDeltaShape, RecurrentState, Sequences
from rollout.layers.cache_spec import StateSpec
from rollout.memory import Region
from rollout.memory.staging import upload, upload_into

_PROGRAMS = 32  # that share the prompts in a graph, which cannot know how many there are


def state_specs(layers: Sequence[GatedDeltaShape]) -> list[StateSpec]:
    """For each layer, those of a `RecurrentState`."""
    specs = []
    for layer in layers:
        specs.append(StateSpec((layer.value_heads, layer.conv_width, 2 * layer.key_dim + layer.value_dim)))
        specs.append(StateSpec((layer.value_heads, layer.key_dim, layer.value_dim), torch.float32))
    return specs


class Recurrence:
    sequences: Sequences  # of the step that was last prepared

    def __init__(
        self, parts: Sequence[Tensor], limits: BatchLimits, rows: int, region: Region, batch_invariant: bool
    ) -> None:
        """`parts` are the memory of `state_specs`, and `rows` those of the device's tables."""
        self.states = [*map(RecurrentState, parts[::2], parts[1::2])]  # by recurrent layer
        self._limits = limits
        self._batch_invariant = batch_invariant
        self._slots = region.take((rows, 1 + limits.row_pages), torch.int32)
        ring = self.states[0].ring
        self._convolved = region.take((limits.tokens, ring.shape[1], ring.shape[3]), ring.dtype)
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
            self._slots,
            self._limits.page_size,
            decoding,
            spans.tolist(),
            self._listed,
            programs,
            self._batch_invariant,
            self._convolved,
        )
