"""Plans the decoding part of a step: its rows, their pages, how often it repeats, and whether it verifies drafts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rollout.common.request import Ints, Needs
from rollout.common.step import MAX_DECODE_STEPS, RUNNING, BatchLimits, StepPlan, no_rows
from rollout.scheduler.pools import Pools
from rollout.scheduler.rows import Rows
from rollout.scheduler.speculation import SpeculationPolicy

# Repeating a step spares the host, but finished rows ride along until the end; so only small batches repeat.
_REPEAT_ROWS = 128
_EACH_STEP = (Needs.ADJUSTMENT | Needs.ROUTES).value


class Decode(NamedTuple):
    """As in `StepPlan`, if the step has no prefill."""

    rows: Ints
    num_decode_steps: int
    width: int
    repaged: Ints


class DecodePlanner:
    def __init__(
        self,
        limits: BatchLimits,
        rows: Rows,
        pools: Pools,
        *,
        window: int | None,
        max_decode_steps: int,
        speculation: str,
    ) -> None:
        """`window` is the furthest that the layers of the main pool look back."""
        assert max_decode_steps <= MAX_DECODE_STEPS
        self._rows, self._pools, self._window = rows, pools, window
        self._page_size = limits.page_size
        self._max_repeats = min(max_decode_steps, limits.page_size)
        self._order = no_rows()  # rows that share pages are adjacent
        self._drafting = SpeculationPolicy(speculation, limits.rows)
        self._drafted = 0  # for each row, in the steps in flight

    def add(self, rows: Ints, cached_pages: int) -> None:
        """Rows that decode from the next step on."""
        self._order = self._rows.beside_kin(self._order, rows, cached_pages)

    def drop_closed(self) -> None:
        """Before any of them is vacated, since another sample may then open it again."""
        self._order = self._order[self._rows.open[self._order]]

    def plan(self) -> Decode | None:
        """None without room."""
        rows = self._rows
        if not rows.occupied:
            self._drafting.reset()
        alive = rows.open[self._order] & (rows.computed[self._order] < rows.final[self._order])
        decoding = self._order = self._order[alive]
        if not len(decoding):
            return Decode(decoding, 1, 1, no_rows())
        if self._window is not None:
            rows.slide(decoding, self._window)
        computed = rows.computed[decoding]
        if self._pools.windows is not None:
            self._pools.windows.slide(decoding, computed)
        num_decode_steps = min(self._max_repeats, max(1, _REPEAT_ROWS // len(decoding)))
        shape = self._drafting.shape(len(decoding))
        if num_decode_steps > 1 or shape is not None:
            plain = not (rows.needs_at(decoding, computed + 1) & _EACH_STEP).any()
            num_decode_steps = min(num_decode_steps, int((rows.final[decoding] - computed).max())) if plain else 1
            if plain and shape is not None:
                drafts = min(num_decode_steps, self._drafting.num_decode_steps(shape))
                repaged = self._page(decoding, drafts * shape.width)
                if repaged is not None:
                    return Decode(decoding, drafts, shape.width, repaged)
        repaged = self._page(decoding, num_decode_steps)
        return None if repaged is None else Decode(decoding, num_decode_steps, 1, repaged)

    def advance(self, plan: StepPlan) -> None:
        """Once the plan is final. Until its result comes, no draft counts as accepted."""
        self._drafted += plan.num_decode_steps * (plan.width - 1)
        self._rows.computed[plan.rows[: plan.decoding]] += plan.num_decode_steps

    def commit(self, plan: StepPlan, counts: Ints, status: Ints) -> tuple[int, int]:
        """`counts` are the tokens that each draw has given. Returns the rows' draft steps, and the accepted tokens."""
        if plan.width == 1:
            self._drafting.record(plan, counts)
            return 0, 0
        self._drafted -= plan.num_decode_steps * (plan.width - 1)
        accepted = np.maximum(counts - plan.num_decode_steps, 0)
        self._rows.computed[plan.rows] += accepted
        self._drafting.record(plan, counts[(status == RUNNING) & (counts > 0)])
        return int((counts - accepted).sum()), int(accepted.sum())

    def _page(self, decoding: Ints, tokens: int) -> Ints | None:
        """Give the rows pages for so many more tokens, even if every draft in flight is right. Returns who got any."""
        rows = self._rows
        ends = np.minimum(rows.computed[decoding] + (self._drafted + tokens), rows.final[decoding])
        missing = -(-ends // self._page_size) - rows.end_page[decoding]
        short = decoding[missing > 0]
        if len(short):
            count = int(missing[missing > 0].sum())
            if not self._pools.reserve_pages(count):
                return None
            for page in range(int(missing.max())):
                rows.add_page(decoding[missing > page])
        return short
