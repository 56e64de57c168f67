"""When to use speculative decoding. It goes by counts and not by a clock, so that a call can be repeated."""

from __future__ import annotations

from rollout.common.request import Ints
from rollout.common.step import RECENT, DraftShape, StepPlan, draft_shape

# "auto" keeps an account, in plain steps. Drafts pay in the tokens that they gain, and are charged what they cost.
_ALLOWANCE = 0.005  # for each plain step, to find out whether drafts have begun to pay
_OPENING = -32 * _ALLOWANCE  # a short call is not worth a try
_MOST = 8.0  # so that drafts which have stopped paying soon end
_TRUSTED = 1.0  # below this, a plan risks only one step


class SpeculationPolicy:
    def __init__(self, mode: str, most_tokens: int) -> None:
        self._mode, self._most_tokens = mode, most_tokens
        self._balance = _OPENING

    def reset(self) -> None:
        self._balance = _OPENING

    def shape(self, rows: int) -> DraftShape | None:
        """Of the next step, if it is to verify drafts for so many rows."""
        if self._mode == "on" or (self._mode == "auto" and self._balance > 0):
            return draft_shape(rows, self._most_tokens)
        return None

    def num_decode_steps(self, shape: DraftShape) -> int:
        return RECENT // shape.width if self._mode == "on" or self._balance >= _TRUSTED else 1

    def record(self, plan: StepPlan, counts: Ints) -> None:
        """`counts` are the tokens that the plan has drawn, for each row that ran through all of it."""
        if plan.width == 1:
            self._balance = max(self._balance, min(self._balance + _ALLOWANCE * plan.num_decode_steps, _ALLOWANCE))
        elif len(counts) and (shape := draft_shape(len(plan.rows), self._most_tokens)) is not None:
            self._balance = min(self._balance + float(counts.mean()) - shape.cost * plan.num_decode_steps, _MOST)
