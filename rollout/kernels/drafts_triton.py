"""The Triton twin of `drafts`. A program searches one source, and then a program for each row takes the best."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import drafts
from rollout.kernels.launch_triton import RUNNING, await_inputs, overlap
from rollout.kernels.tables import RowTables

SUFFIX, SOURCES = tl.constexpr(drafts.SUFFIX), tl.constexpr(drafts.SOURCES)


@triton.jit(do_not_specialize=["width"])
def _search(
    rows: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, status: tl.tensor, prompt_lengths: tl.tensor,
    families: tl.tensor, found: tl.tensor, width: int, table_rows: int, context: int,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves one number that holds the match's length, its place and its row, in that order of weight."""
    await_inputs(OVERLAP)
    row, nth = tl.load(rows + tl.program_id(0) * width), tl.program_id(1)
    every = tl.arange(0, ROWS)
    kin = (tl.load(families + every, every < table_rows, -1) == tl.load(families + row)) & (every != row)
    source = tl.where(nth == 0, row, tl.max(tl.where(kin & (tl.cumsum(kin.to(tl.int32), 0) == nth), every, -1)))
    best = tl.zeros([BLOCK], tl.int64)
    if (source >= 0) & (tl.load(status + row) == RUNNING):
        length, end = tl.load(lengths + row), tl.load(lengths + source)
        own, text = tokens + row.to(tl.int64) * context + length, tokens + source.to(tl.int64) * context
        for start in range(tl.where(nth == 0, 1, tl.load(prompt_lengths + row)), end, BLOCK):
            places = start + tl.arange(0, BLOCK)
            matching, matched = places < end, tl.zeros([BLOCK], tl.int64)
            for back in tl.static_range(1, SUFFIX + 1):
                theirs = tl.load(text + places - back, (places >= back) & (places < end), -1)
                matching &= theirs == tl.load(own - back, length >= back, -2)
                matched += matching.to(tl.int64)
            best = tl.maximum(best, tl.where(matched > 0, matched << 48 | places.to(tl.int64) << 16 | source, 0))
    tl.store(found + tl.program_id(0) * SOURCES + nth, tl.max(best))


@triton.jit(do_not_specialize=["width"])
def _guess(
    rows: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, status: tl.tensor, max_lengths: tl.tensor,
    found: tl.tensor, width: int, context: int, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.load(rows + tl.program_id(0) * width)
    if tl.load(status + row) == RUNNING:
        best = tl.max(tl.load(found + tl.program_id(0) * SOURCES + tl.arange(0, SOURCES)))
        source, place = tl.where(best > 0, best & 0xFFFF, row), (best >> 16 & 0xFFFFFFFF).to(tl.int32)
        length, end, steps = tl.load(lengths + row), tl.load(lengths + source), tl.arange(0, 16)
        places = place + tl.where(source == row, steps % (end - place), steps)
        known = (best > 0) & (places < end) & (length + steps < tl.load(max_lengths + row) - 1)
        guesses = tl.load(tokens + source * context + places, known, -1)
        tl.store(
            tokens + row.to(tl.int64) * context + length + steps,
            guesses,
            (steps < width - 1) & (length + steps < context),
        )


def propose(rows: Tensor, tables: RowTables, width: int, scratch: Tensor) -> None:
    count, context = len(rows) // width, tables.tokens.stride(0)
    common = rows, tables.tokens, tables.length, tables.status
    _search[(count, SOURCES.value)](
        *common, tables.prompt_length, tables.family, scratch, width, tables.rows, context,
        ROWS=triton.next_power_of_2(tables.rows), BLOCK=2048, num_warps=8, **overlap(rows.device),
    )  # fmt: skip
    _guess[(count,)](*common, tables.max_length, scratch, width, context, num_warps=1, **overlap(rows.device))
