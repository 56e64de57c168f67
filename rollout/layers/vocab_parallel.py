"""The embedding and the head under tensor parallelism, where each rank has a range of the vocabulary."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.common.step import BatchLimits
from rollout.kernels import Kernels
from rollout.kernels.operands import M_PADDING
from rollout.kernels.tables import RowTables, StepTokens
from rollout.layers.sharding import shard_start
from rollout.memory import Region
from weight_sync.transport.communicator import Communicator


class VocabParallel:
    """Only rank 0 knows the samples' tokens, and only it gets the logits. So the ranks cannot come to disagree."""

    def __init__(
        self, group: Communicator, embedding: Tensor, ids: Tensor, limits: BatchLimits, region: Region, head: bool
    ) -> None:
        """`ids` has, for each token of the vocabulary, its row of the whole embedding."""
        self._group = group
        self._embedding = embedding
        self._width = len(embedding)
        self._starts = [shard_start(rank, group.size, len(ids), self._width) for rank in range(group.size)]
        # An embedding of each token as its row, with which the usual kernel finds a step's tokens.
        self._ids = ids[:, None]
        self._found = region.take((3 * limits.tokens,), torch.int32)
        self._chunk = -(-limits.rows // M_PADDING) * M_PADDING  # of logits at a time
        if head:
            blocks = 1 if group.rank else 1 + group.size  # the rank's own, and on rank 0 then those of all
            self._logits = region.take((blocks, self._chunk * self._width), torch.float32)

    def embed(self, kernels: Kernels, tables: RowTables, tokens: StepTokens, out: Tensor, scratch: Tensor) -> None:
        """`scratch` has the shape of `out`, and the embedding's dtype."""
        group = self._group
        found = self._found[: 3 * len(out)].view(3, -1)
        ids, positions, slots = found
        if not group.rank:
            kernels.embedding.embed(tables, tokens, self._ids, ids[:, None])
            torch.stack([tokens.positions, tokens.slots], out=found[1:])
        group.broadcast(found)
        tokens.positions.copy_(positions)
        tokens.slots.copy_(slots)
        own_ids = (ids - self._starts[group.rank]).clamp_(0, self._width - 1)
        out.copy_(torch.index_select(self._embedding, 0, own_ids, out=scratch))
        out.masked_fill_(((ids // self._width != group.rank) | (positions < 0))[:, None], 0)
        group.all_reduce(out)

    def logits(self, x: Tensor, head: Callable[[Tensor, Tensor], None], out: Tensor) -> None:
        """From rank 0's `x` to rank 0's `out`. `head` multiplies by this rank's shard."""
        self._group.broadcast(x)
        for start in range(0, len(x), self._chunk):
            chunk = x[start : start + self._chunk]
            blocks = self._logits[:, : len(chunk) * self._width].unflatten(1, (len(chunk), -1))
            head(chunk, blocks[0])
            self._group.gather(blocks[0], blocks[1:])
            for first, block in zip(self._starts, blocks[1:], strict=False):
                out[start : start + len(chunk), first : first + self._width] = block
