"""What passes between the scheduler and the runner."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.types import Details, Ints, Sample, Scores

# A row's status on the device.
RUNNING, STOPPED, FULL, BROKEN = range(4)

MAX_REPEATS = 4  # decode steps that one plan may run back to back


def no_rows() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Limits:
    """The sizes that scheduler and runner agree on."""

    rows: int
    context: int
    page_size: int
    chunk: int  # prompt tokens in one step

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
    forked: bool  # a sibling's row computes these tokens


@dataclass
class StepPlan:
    """Entry e computes `counts[e]` tokens of `rows[e]` from position `starts[e]`; then the draws are made."""

    rows: Ints  # [E]
    starts: Ints  # [E]
    counts: Ints  # [E]
    lengths: Ints  # [E] all the tokens that the row has; more than start + count while its prompt is partly computed
    decoding: int  # the leading entries that compute their newest token; siblings are adjacent

    # The scheduler's live tables, by row: valid until it next runs.
    page_table: Ints  # [rows, row_pages]
    samples: list[Sample | None]

    adapters: tuple[int, ...] = ()  # the numbers of those that the rows use, other than 0
    routed: Ints = field(default_factory=no_rows)  # the entries whose experts are wanted
    repeats: int = 1  # above 1 only when every entry is decoding
    draw_rows: Ints = field(default_factory=no_rows)  # [S]
    draw_entries: Ints = field(default_factory=no_rows)  # [S] whose last token gives the logits; one for a whole group
    draw_needs: Ints = field(default_factory=no_rows)  # [S] bits of Needs

    admitted: list[Admission] = field(default_factory=list)
    repaged: Ints = field(default_factory=no_rows)  # the rows that gained pages
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # (page, a sibling's page, tokens)

    def sample(self, row: int) -> Sample:
        sample = self.samples[row]
        assert sample is not None
        return sample

    @property
    def only_decodes(self) -> bool:
        return self.decoding == len(self.rows)

    @cached_property
    def needs(self) -> int:
        """Of any draw."""
        return int(np.bitwise_or.reduce(self.draw_needs, initial=0))

    @property
    def draw_positions(self) -> Ints:
        """[S] the position of each row's first drawn token."""
        return (self.starts + self.counts)[self.draw_entries]


@dataclass
class StepResult:
    """What a plan's draws gave. Only the first `counts[s]` columns of draw s are valid."""

    tokens: Ints  # [S, K]
    logprobs: NDArray[np.float32]  # [S, K]
    counts: Ints  # [S]
    status: Ints  # [S]
    details: dict[int, Details] = field(default_factory=dict)  # by draw
    scores: list[tuple[Scores, int, list[Details]]] = field(default_factory=list)  # (whose, from which index, what)
    pooled: list[tuple[Sample, list[float]]] = field(default_factory=list)
    routes: NDArray[np.int16] | None = None  # [tokens, layers, K], of all entries
    errors: list[tuple[Sample, Exception]] = field(default_factory=list)
    spoiled: bool = False  # some pages hold NaN, so the prefix cache must forget them
    failure: Exception | None = None  # the step was not finished, and any running sample may count on its pages
