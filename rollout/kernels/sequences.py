"""What the kernels of recurrent layers know of a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.tables import StepTokens


class Sequences(NamedTuple):
    """How a step's tokens continue the rows. The first `decoding` are one token of a row each, and spans follow."""

    # int32 [rows, 1 + row_pages]. First the row's slot; then, for each number of pages, the slot that is to get a
    # checkpoint of the state after so many, or -1.
    slots: Tensor
    page_size: int
    decoding: int
    spans: list[list[int]]  # (first token, tokens)
    # For a CUDA graph, in which the host's counts are only bounds: the number of spans and `decoding`, then the spans.
    listed: Tensor  # int32 [1 + spans, 2]
    programs: int  # that share the spans
    batch_invariant: bool  # then `decoding` is 0


def chunks(tokens: StepTokens, plan: Sequences, state: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For the references: L tokens of E rows [E, L], with the rows' slots and their first positions.

    The caller advances `state` by each, after which this makes the checkpoints. Tokens at position -1 are left out.
    """
    decoding = torch.nonzero(tokens.positions[: plan.decoding] >= 0)
    pieces = [decoding] if len(decoding) else []
    step = 1 if plan.batch_invariant else plan.page_size
    for first, count in plan.spans:
        start = int(tokens.positions[first])
        if start >= 0:
            cuts = list(range(step - start % step, count, step))
            pieces += torch.arange(first, first + count, device=decoding.device)[None].tensor_split(cuts, 1)
    for indices in pieces:
        rows, starts = tokens.rows[indices[:, 0]].long(), tokens.positions[indices[:, 0]].long()
        own = plan.slots[rows, 0].long()
        yield indices, own, starts
        ends = starts + indices.shape[1]
        checkpoints = plan.slots[rows, ends // plan.page_size].long()
        wanted = (ends % plan.page_size == 0) & (checkpoints >= 0)
        for tensor in state:
            tensor[checkpoints[wanted]] = tensor[own[wanted]]
