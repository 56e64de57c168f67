"""Gives each sample that asked for them the experts of its tokens."""

import numpy as np
from numpy.typing import NDArray

from rollout.common.step import StepPlan


def record_routes(plan: StepPlan, routes: NDArray[np.int16]) -> None:
    """`routes` is [tokens, layers, K]. A sample that shares a prompt's prefill takes its leader's."""
    ends, own = plan.counts.cumsum(), {}
    for entry in plan.routed.tolist():
        record = plan.sample(plan.rows[entry]).routes
        assert record is not None
        own[entry] = record
        record.extend(int(plan.starts[entry]), routes[ends[entry] - plan.counts[entry] : ends[entry]].copy())
    for row, entry in zip(plan.draw_rows[plan.decoding :], plan.draw_entries[plan.decoding :], strict=True):
        record = plan.sample(row).routes
        if record is not None and record is not own[entry]:
            record.follow(own[entry])
