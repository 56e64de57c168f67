"""One rank's shard of the forward pass. An all-reduce after attention and after the MLP gives each the residual."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor

from rollout.common.step import BatchLimits
from rollout.distributed.sharding import shard_start
from rollout.distributed.tp_driver import TPDriver
from rollout.distributed.tp_group import TPGroup
from rollout.kernels import Kernels
from rollout.kernels.lora.reference import LoRABlocks
from rollout.kernels.moe.reference import MoEWeights
from rollout.kernels.operands import M_PADDING, Linear, Normed, RMSNorm, Scratch
from rollout.kernels.tables import RowTables, StepTokens
from rollout.memory import Region
from rollout.models.decoder import Decoder
from rollout.models.parameters import Weights


class TPDecoder(Decoder):
    """Only rank 0 knows the samples' tokens, and only it gets the logits. So the ranks cannot come to disagree."""

    def __init__(
        self,
        tp_group: TPGroup,
        driver: TPDriver | None,
        vocab_size: int,
        weights: Weights,
        kernels: Kernels,
        limits: BatchLimits,
        region: Region,
        tables: RowTables,
        cache: Tensor,
        lora_blocks: LoRABlocks,
    ) -> None:
        super().__init__(weights, kernels, limits, region, tables, cache, lora_blocks)
        self._tp_group = tp_group
        self._driver = driver
        self._vocab_per_rank = len(weights.embedding)
        self._vocab_starts = [
            shard_start(rank, tp_group.size, vocab_size, self._vocab_per_rank) for rank in range(tp_group.size)
        ]
        # An embedding of each id as itself, with which the usual kernel finds a step's tokens.
        self._ids = torch.arange(vocab_size, dtype=torch.int32, device=weights.device)[:, None]
        self._found = region.take((3 * limits.tokens,), torch.int32)
        self._logits_chunk = -(-limits.rows // M_PADDING) * M_PADDING  # of logits at a time
        if weights.head is not None:
            # The rank's own, and on rank 0 then those of all.
            blocks = 1 if tp_group.rank else 1 + tp_group.size
            self._logits = region.take((blocks, self._logits_chunk * self._vocab_per_rank), torch.float32)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Of a worker's arguments, only the length of `hidden` counts."""
        count, tp_group = len(hidden), self._tp_group
        with nullcontext() if self._driver is None else self._driver.lockstep("logits", count):
            normed = self._final[:count] if tp_group.rank else self.final(hidden)
            tp_group.broadcast(normed)
            for start in range(0, count, self._logits_chunk):
                lines = normed[start : start + self._logits_chunk]
                blocks = self._logits[:, : len(lines) * self._vocab_per_rank].unflatten(1, (len(lines), -1))
                self._head(lines, blocks[0])
                tp_group.gather(blocks[0], blocks[1:])
                for first, block in zip(self._vocab_starts, blocks[1:], strict=False):
                    out[start : start + len(lines), first : first + self._vocab_per_rank] = block
        return out[:count]

    def _embed(self, tokens: StepTokens) -> None:
        tp_group, hidden = self._tp_group, self.hidden[: len(tokens.rows)]
        found = self._found[: 3 * len(hidden)].view(3, -1)
        ids, positions, slots = found
        if not tp_group.rank:
            self._kernels.embedding.embed(self._tables, tokens, self._ids, ids[:, None])
            torch.stack([tokens.positions, tokens.slots], out=found[1:])
        tp_group.broadcast(found)
        tokens.positions.copy_(positions)
        tokens.slots.copy_(slots)
        lines = (ids - self._vocab_starts[tp_group.rank]).clamp_(0, self._vocab_per_rank - 1)
        hidden.copy_(torch.index_select(self._parameters.embedding, 0, lines, out=self._final[: len(hidden)]))
        hidden.masked_fill_(((ids // self._vocab_per_rank != tp_group.rank) | (positions < 0))[:, None], 0)
        tp_group.all_reduce(hidden)

    def _add_and_norm(self, x: Tensor, layer: Linear, norm: RMSNorm, scratch: Scratch, next_weight: Tensor) -> Normed:
        hidden = self.hidden[: len(x)]
        if self._tp_group.rank:  # rank 0 alone brings the residual and the bias into the sum
            hidden.zero_()
            layer = layer._replace(bias=None)
        self._kernels.layers.add(x, layer, hidden, scratch, next_weight)
        self._tp_group.all_reduce(hidden)
        normed: Normed = self._kernels.layers.rms_norm(hidden, norm, scratch.normed)
        return normed

    def _moe(self, x: Tensor, experts: MoEWeights, layer: int, tokens: StepTokens, scratch: Scratch) -> None:
        if self._tp_group.rank:
            self.hidden[: len(x)].zero_()
        super()._moe(x, experts, layer, tokens, scratch)
        self._tp_group.all_reduce(self.hidden[: len(x)])
