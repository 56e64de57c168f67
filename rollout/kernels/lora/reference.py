"""LoRA's term in a projection, for tokens with different adapters: shrink by A, then expand by B.

An adapter is stored as blocks. A block holds RANK ranks of every projection, at offsets that all blocks share. Every
token goes through every block in use, and keeps the result only of its own adapter's: nothing is sorted or gathered.
Stacks of experts come last, and the blocks of an adapter that leaves them alone end before them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.tables import RowTables
from rollout.memory import Region
from rollout.memory.staging import upload_into

RANK, MAX_BLOCKS = 16, 64


class LoRAOffsets(NamedTuple):
    """Of one projection in a LoRA block. Each of its parts, such as q, k and v, has its own A and its own rows of B.

    The parts of a stack are its experts.
    """

    start: int
    inputs: int
    parts: tuple[int, ...]  # rows

    @property
    def b_start(self) -> int:
        return self.start + len(self.parts) * RANK * self.inputs

    @property
    def end(self) -> int:
        return self.b_start + sum(self.parts) * RANK

    def a(self, lora_blocks: Tensor, part: int) -> Tensor:
        """[..., RANK, inputs]"""
        return self.stacked_a(lora_blocks)[..., part, :, :]

    def b(self, lora_blocks: Tensor, part: int) -> Tensor:
        """[..., rows, RANK]"""
        return lora_blocks[..., self.b_start : self.end].unflatten(-1, (-1, RANK)).split(list(self.parts), -2)[part]

    def stacked_a(self, lora_blocks: Tensor) -> Tensor:
        """[..., experts, RANK, inputs]"""
        return lora_blocks[..., self.start : self.b_start].unflatten(-1, (-1, RANK, self.inputs))

    def stacked_b(self, lora_blocks: Tensor) -> Tensor:
        """[..., experts, rows, RANK]"""
        return lora_blocks[..., self.b_start : self.end].unflatten(-1, (len(self.parts), -1, RANK))

    @property
    def bounds(self) -> list[int]:
        """The first rows of the second, third and fourth part."""
        return [*accumulate((*self.parts, 0, 0))][:3]


class LoRABlocks:
    """Those that a step uses. Kernels find them by address, so a graph outlives any adapter."""

    def __init__(self, region: Region, tables: RowTables, rows: Tensor, dtype: torch.dtype, elements: int) -> None:
        """`rows` is each token's row, and `elements` is from `scratch_size`."""
        self.rows, self.adapters = rows, tables.adapter
        self.listed: list[tuple[Tensor, int]] = []  # with the number of its adapter
        # Their count, and then (address, adapter) of each. The second is of those that reach the stacks of experts.
        self.table, self.stack_table = (region.take((1 + MAX_BLOCKS, 2), torch.int64) for _ in range(2))
        self.shrunk = region.take((MAX_BLOCKS, elements), dtype)  # x times A, as [K splits, tokens, parts * RANK]

    def use(self, listed: Sequence[tuple[Tensor, int]], stacks_start: int = 0) -> None:
        self.listed = list(listed)
        for table, start in ((self.table, 0), (self.stack_table, stacks_start)):
            lines = [(lora_block.data_ptr(), adapter) for lora_block, adapter in listed if len(lora_block) > start]
            upload_into(table[: 1 + len(lines)], [(len(lines), 0), *lines])


class LoRAArgs(NamedTuple):
    lora_blocks: LoRABlocks
    place: LoRAOffsets
    first: int = 0  # the token that the input's first row is


def scratch_size(tokens: int) -> int:
    return 1


def add(x: Tensor, lora_args: LoRAArgs, out: Tensor, batch_invariant: bool = False) -> None:
    """out += x A^T B^T, with each token's own A and B."""
    lora_blocks, place, first = lora_args
    if batch_invariant and len(x) > 1:
        for token in range(len(x)):
            add(x[token : token + 1].clone(), lora_args._replace(first=first + token), out[token : token + 1])
        return
    adapters = lora_blocks.adapters[lora_blocks.rows[first : first + len(x)].long(), None]
    for lora_block, adapter in lora_blocks.listed:
        for part, columns in enumerate(out.split(list(place.parts), 1)):
            shrunk = torch.where(adapters == adapter, x @ place.a(lora_block, part).T, 0)
            columns.addmm_(shrunk.to(out.dtype), place.b(lora_block, part).T.to(out.dtype))


def add_for_expert(x: Tensor, lora_args: LoRAArgs, expert: int, tokens: Tensor, out: Tensor) -> None:
    """The same for one expert of a stack, where the rows of `x` are these `tokens`."""
    lora_blocks, place, first = lora_args
    adapters = lora_blocks.adapters[lora_blocks.rows[first + tokens].long(), None]
    for lora_block, adapter in lora_blocks.listed:
        if len(lora_block) >= place.end:
            shrunk = torch.where(adapters == adapter, x @ place.stacked_a(lora_block)[expert].T, 0)
            out += shrunk @ place.stacked_b(lora_block)[expert].T
