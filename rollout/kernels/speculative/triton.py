"""The n-gram lookup in Triton. A program searches one source, and then a program for each row takes the best."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import RUNNING, launch_options, masked_if, pdl_wait
from rollout.kernels.sampling.triton import LN_2, gumbel_log2
from rollout.kernels.speculative import reference as drafts
from rollout.kernels.tables import RowTables

SUFFIX, SOURCES = tl.constexpr(drafts.SUFFIX), tl.constexpr(drafts.SOURCES)
MATCH, OWN, HINT, NOISE = map(tl.constexpr, (drafts.MATCH, drafts.OWN, drafts.HINT, drafts.NOISE))


@triton.jit(do_not_specialize=["width"])
def _search_ngrams(
    rows: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    status: tl.tensor,
    prompt_lengths: tl.tensor,
    prompt_hashes: tl.tensor,
    hints: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    temperatures: tl.tensor,
    found: tl.tensor,
    width: int,
    table_rows: int,
    context: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Leaves one number that holds the best place's points, the place and its row, in that order of weight."""
    pdl_wait(USE_PDL)
    row, nth = tl.load(rows + tl.program_id(0) * width), tl.program_id(1)
    every = tl.arange(0, ROWS)
    kin = (tl.load(prompt_hashes + every, every < table_rows, -1) == tl.load(prompt_hashes + row)) & (every != row)
    source = tl.where(nth == 0, row, tl.max(tl.where(kin & (tl.cumsum(kin.to(tl.int32), 0) == nth), every, -1)))
    best = tl.zeros([BLOCK], tl.int64)
    if (source >= 0) & (tl.load(status + row) == RUNNING):
        length, end = tl.load(lengths + row), tl.load(lengths + source)
        own = tokens + row.to(tl.int64) * context + length
        text = tokens + source.to(tl.int64) * context
        low = tl.load(seed_low + row).to(tl.uint32)
        high = tl.load(seed_high + row).to(tl.uint32)
        hint = tl.load(hints + row)
        rate = NOISE * LN_2 * tl.minimum(tl.load(temperatures + row), 1.0)
        for start in range(tl.where(nth == 0, 1, tl.load(prompt_lengths + row)), end + 1, BLOCK):
            places = start + tl.arange(0, BLOCK)
            matching, matched = places < end, tl.zeros([BLOCK], tl.float32)
            for back in tl.static_range(1, SUFFIX + 1):
                theirs = tl.load(text + places - back, (places >= back) & (places < end), -1)
                matching &= theirs == tl.load(own - back, length >= back, -2)
                matched += matching.to(tl.float32)
            ids = tl.load(text + places, places < end, hint)
            noise = gumbel_log2(ids.to(tl.uint32), low, high, length.to(tl.uint32))
            points = MATCH * tl.log2(1 + matched) + rate * noise
            points += tl.where(nth == 0, OWN, 0) + tl.where(ids == hint, HINT, 0) + 0.5
            competing = (matched > 0) | masked_if((nth == 0) & (hint >= 0), places == end)
            packed = points.to(tl.int64) << 48 | places.to(tl.int64) << 16 | source
            best = tl.maximum(best, tl.where(competing, packed, 0))
    tl.store(found + tl.program_id(0) * SOURCES + nth, tl.max(best))


@triton.jit(do_not_specialize=["width"])
def _write_drafts(
    rows: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    status: tl.tensor,
    max_lengths: tl.tensor,
    hints: tl.tensor,
    found: tl.tensor,
    width: int,
    context: int,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row = tl.load(rows + tl.program_id(0) * width)
    if tl.load(status + row) == RUNNING:
        best = tl.max(tl.load(found + tl.program_id(0) * SOURCES + tl.arange(0, SOURCES)))
        source = tl.where(best > 0, best & 0xFFFF, row)
        place = (best >> 16 & 0xFFFFFFFF).to(tl.int32)
        length = tl.load(lengths + row)
        end = tl.load(lengths + source)
        steps = tl.arange(0, 16)
        places = place + tl.where(source == row, steps % tl.maximum(end - place, 1), steps)
        wanted = masked_if(best > 0, length + steps < tl.load(max_lengths + row) - 1)
        draft_tokens = tl.load(tokens + source * context + places, wanted & (places < end), -1)
        draft_tokens = tl.where(masked_if(place == end, wanted & (steps == 0)), tl.load(hints + row), draft_tokens)
        tl.store(
            tokens + row.to(tl.int64) * context + length + steps,
            draft_tokens,
            (steps < width - 1) & (length + steps < context),
        )


def propose(rows: Tensor, tables: RowTables, width: int, scratch: Tensor) -> None:
    count, context = len(rows) // width, tables.tokens.stride(0)
    common = rows, tables.tokens, tables.length, tables.status
    _search_ngrams[(count, SOURCES.value)](
        *common,
        tables.prompt_length,
        tables.prompt_hash,
        tables.hint,
        tables.seed_low,
        tables.seed_high,
        tables.temperature,
        scratch,
        width,
        tables.rows,
        context,
        ROWS=triton.next_power_of_2(tables.rows),
        BLOCK=2048,
        num_warps=8,
        **launch_options(rows.device),
    )
    _write_drafts[(count,)](
        *common, tables.max_length, tables.hint, scratch, width, context, num_warps=1, **launch_options(rows.device)
    )
