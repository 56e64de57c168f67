"""What the blocks of a forward pass have in common: the step's tensors, and the way into the residual stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from rollout.attention import Attention
from rollout.attention.recurrent import Recurrence
from rollout.kernels import Kernels
from rollout.kernels.lora.reference import LoRAArgs
from rollout.kernels.moe.reference import Routing
from rollout.kernels.operands import Linear, Normed, RMSNorm, Scratch
from rollout.kernels.tables import StepTokens
from rollout.models.blocks.builder import Buffer
from weight_sync.transport.communicator import Communicator


class Next(NamedTuple):
    """What follows a block."""

    norm: RMSNorm | None  # which this block's last kernel applies
    weight: Tensor  # of the first GEMM, which this block's last may start to fetch


class Block:
    norm: RMSNorm | None = None  # of its input
    post_norm: RMSNorm | None = None  # of its branch, before that is added
    gain: Tensor | None = None  # [1], on the residual stream after that
    first_weight: Tensor

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        """From its own normed input to that of the next block."""
        raise NotImplementedError


@dataclass
class Step:
    kernels: Kernels
    tokens: StepTokens
    rope_tokens: StepTokens  # with their lines of the RoPE tables as positions
    window_tokens: StepTokens  # the same, with their slots in the layers that have a window
    ropes: Sequence[Tensor]  # by layer
    caches: Sequence[Tensor]
    hidden: Tensor  # the residual stream
    buffers: Mapping[Buffer, Tensor]
    scratch: Scratch
    # Without these two, tokens are not mixed, which serves to compile the other kernels.
    attention: Attention | None
    recurrence: Recurrence | None = None
    cache_scales: Sequence[Tensor] = ()  # if the caches are in FP8
    lookahead: Tensor | None = None  # as in `ScoreMod`, if the step has images
    branch: Tensor | None = None  # for branches that are normed or scaled, and so cannot go straight into `hidden`
    branch_scale: float = 1.0
    routing: Routing | None = None  # with `topk_ids` for each layer
    adapters: Mapping[object, LoRAArgs] = field(default_factory=dict)  # by the `id` of a weight; empty without LoRA
    group: Communicator | None = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank

    def adapted(self, layer: Linear) -> Linear:
        return layer._replace(lora_args=self.adapters[id(layer.weight)]) if self.adapters else layer

    def row_parallel(self, layer: Linear) -> Linear:
        """Rank 0 alone brings the bias into a sum over the ranks."""
        return self.adapted(layer._replace(bias=None) if self.rank else layer)

    def norm(self, norm: RMSNorm | None) -> Normed:
        """Of the residual stream."""
        return (
            Normed(self.hidden)
            if norm is None
            else self.kernels.layers.rms_norm(self.hidden, norm, self.scratch.normed)
        )

    def project(self, x: Normed, layer: Linear, out: Tensor, next_weight: Tensor) -> Tensor:
        self.kernels.layers.project(x, self.adapted(layer), out.flatten(1), self.scratch, next_weight)
        return out

    def add(self, x: Tensor, layer: Linear, block: Block, after: Next) -> Normed:
        """A block's last projection, its all-reduce, the residual's add, and the next norm."""
        ops, layer = self.kernels.layers, self.row_parallel(layer)
        if self.branch is not None:
            ops.project_branch(x, layer, self.branch, self.scratch, after.weight)
        elif self.group is None:
            return ops.add_and_norm(x, layer, self.hidden, after.norm, self.scratch, after.weight)
        else:
            ops.add(x, layer, self.begin_sum(), self.scratch, after.weight)
        return self.end_sum(block, after)

    def begin_sum(self) -> Tensor:
        """The tensor that a block adds its outputs to. Rank 0 alone brings the residual into it."""
        if self.branch is not None:
            return self.branch.zero_()
        return self.hidden.zero_() if self.rank else self.hidden

    def end_sum(self, block: Block, after: Next) -> Normed:
        self.all_reduce(self.hidden if self.branch is None else self.branch)
        return self.norm(after.norm) if self.branch is None else self.add_branch(block, after)

    def add_branch(self, block: Block, after: Next) -> Normed:
        arguments = block.post_norm, self.branch_scale, self.hidden, after.norm, self.scratch.normed, block.gain
        return self.kernels.layers.add_branch(self.branch, *arguments)

    def all_reduce(self, partial: Tensor) -> None:
        if self.group is not None:
            self.group.all_reduce(partial)
