"""What passes between the scheduler and the runner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.common.request import Ints, PromptLogprobs, Sample

# A row's status on the device.
RUNNING, STOPPED, FULL, BROKEN = range(4)

MAX_DECODE_STEPS = 4  # decode steps that one plan may run back to back
RECENT = 16  # tokens that one plan may draw for a row


class DraftShape(NamedTuple):
    """Of a step that verifies drafts."""

    rows: int  # at most
    width: int  # tokens for each row: its newest, and then draft tokens
    cost: float  # in plain steps; that of the smallest model in benchmarks/drafts.py, on an H100, rounded up


DRAFT_SHAPES = (
    DraftShape(1, 8, 1.15),
    DraftShape(2, 8, 1.2),
    DraftShape(4, 4, 1.2),
    DraftShape(8, 8, 1.35),
    DraftShape(16, 4, 1.25),
    DraftShape(24, 4, 1.25),
    DraftShape(32, 4, 1.25),
)


def draft_shape(rows: int, most_tokens: int) -> DraftShape | None:
    shape = next((shape for shape in DRAFT_SHAPES if rows <= shape.rows), None)
    return shape if shape is not None and shape.rows * shape.width <= most_tokens else None


def default_page_size(device_type: str) -> int:
    return 64 if device_type == "cuda" else 16


def no_rows() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class BatchLimits:
    """The sizes that scheduler and runner agree on."""

    rows: int
    context: int
    page_size: int
    chunk: int  # prompt tokens in one step
    window_table: bool = False  # layers with a window have a page table of their own

    @property
    def tokens(self) -> int:
        """Tokens in one step: a chunk, and one for every running row."""
        return self.chunk + self.rows

    @property
    def row_pages(self) -> int:
        return -(-self.context // self.page_size)


class Admission(NamedTuple):
    row: int
    sample: Sample
    tokens: Ints  # the prompt, and what the sample drew before it was preempted
    leader: int | None  # the sibling's row that computes these tokens


class StatePlan(NamedTuple):
    """What a step that admits rows does with the slots of recurrent state. A copy is (source, target)."""

    rows: Ints  # those admitted
    slots: Ints  # [rows, 1 + row_pages]: each one's slot, and for each number of pages that of a checkpoint, or -1
    restores: list[tuple[int, int]]  # before the forward pass, from checkpoints
    forks: list[tuple[int, int]]  # after it, to siblings


class WindowPlan(NamedTuple):
    """The pages of layers with a window, where those have a table of their own."""

    page_table: Ints  # live, like the plan's. Where a row holds no page, it has a negative number that no other has
    copies: list[tuple[int, int, int]]  # as in the plan
    parted: Ints  # the rows that have given up pages that others still hold


@dataclass
class StepPlan:
    """Entry e computes `counts[e]` tokens of `rows[e]` from position `starts[e]`; then the draws are made."""

    rows: Ints  # [E]
    starts: Ints  # [E] for a decoding row, the device may be further on, by drafts that were right
    counts: Ints  # [E]
    lengths: Ints  # [E] all the tokens that the row has; more than start + count while its prompt is partly computed
    decoding: int  # the leading entries that compute their newest token; siblings are adjacent

    # The scheduler's live tables, by row: valid until it next runs.
    page_table: Ints  # [rows, row_pages]
    samples: list[Sample | None]

    adapters: tuple[int, ...] = ()  # the numbers of those that the rows use, other than 0
    routed: Ints = field(default_factory=no_rows)  # the entries whose experts are wanted
    num_decode_steps: int = 1  # above 1 only when every entry is decoding
    width: int = 1  # likewise: each entry then computes as many tokens, all but the first of them drafted
    draw_rows: Ints = field(default_factory=no_rows)  # [S]
    draw_entries: Ints = field(default_factory=no_rows)  # [S] whose last token gives the logits; one for a whole group
    draw_needs: Ints = field(default_factory=no_rows)  # [S] bits of Needs

    admitted: list[Admission] = field(default_factory=list)
    repaged: Ints = field(default_factory=no_rows)  # the rows that gained pages, or have parted from others
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # (page, a sibling's page, tokens)
    states: StatePlan | None = None
    windows: WindowPlan | None = None
    lookahead: Ints | None = None  # [tokens]: how many later ones each sees, in a bidirectional image

    def sample(self, row: int) -> Sample:
        sample = self.samples[row]
        assert sample is not None
        return sample

    def pages_of(self, windowed: bool) -> Ints:
        """The page table of a layer with a window, or without one."""
        return self.windows.page_table if windowed and self.windows is not None else self.page_table

    @property
    def only_decodes(self) -> bool:
        return self.decoding == len(self.rows)

    @cached_property
    def needs(self) -> int:
        """Of any draw."""
        return int(np.bitwise_or.reduce(self.draw_needs, initial=0))

    def lanes(self) -> StepPlan:
        """With an entry for each of the `width` tokens of a row."""
        rows, starts = self.rows.repeat(self.width), self.starts.repeat(self.width)
        lengths = starts + 1 - np.arange(len(rows), dtype=np.int32) % self.width
        return replace(self, rows=rows, starts=starts, counts=np.ones_like(rows), lengths=lengths, decoding=len(rows))

    @property
    def draw_positions(self) -> Ints:
        """[S] the position of each row's first drawn token, but for drafts in flight."""
        return (self.starts + self.counts)[self.draw_entries]


@dataclass
class StepResult:
    """What a plan's draws gave. Only the first `counts[s]` columns of draw s are valid."""

    tokens: Ints  # [S, K]
    logprobs: NDArray[np.float32]  # [S, K]
    counts: Ints  # [S]
    status: Ints  # [S]
    # For each token that has them, in the order drawn: its row, its details, and the pairs and candidates in those.
    details: list[Iterable[tuple[int, bytes, int]]] = field(default_factory=list)
    # (whose, from which index, what).
    scores: list[tuple[PromptLogprobs, int, list[bytes]]] = field(default_factory=list)
    pooled: list[tuple[Sample, list[float]]] = field(default_factory=list)
    routes: NDArray[np.int16] | None = None  # [tokens, layers, K], of all entries
    errors: list[tuple[Sample, Exception]] = field(default_factory=list)
    spoiled: bool = False  # some pages hold NaN, so the prefix cache must forget them
    failure: Exception | None = None  # the step was not finished, and any running sample may count on its pages
