"""When the streams that may be coalesced get their next chunk.

A chunk costs its reader about 0.1 ms of Python, on a thread that shares the interpreter's lock with the engine's. So
all streams together get only so many a second, and under load each chunk has more tokens.
"""

from __future__ import annotations

import time

import numpy as np

from rollout.common.request import Ints
from rollout.scheduler.rows import Rows

_CHUNKS_PER_SECOND = 2000
_CHUNKS_PER_STEP = 2  # at least


class StreamPacer:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._last = time.monotonic()

    def report(self, *, everything: bool) -> None:
        """After a step. A sample's first token never waits."""
        rows, now = self._rows, time.monotonic()
        allowed = max(_CHUNKS_PER_STEP, int((now - self._last) * _CHUNKS_PER_SECOND))
        self._last = now
        behind = np.flatnonzero(rows.paced & rows.open & (rows.drawn > rows.reported)).astype(np.int32)
        if not len(behind):
            return
        if not everything:
            behind = self._most_urgent(behind, allowed)
        rows.reported[behind] = rows.drawn[behind]
        for row in behind.tolist():
            rows.record(row)
            sample = rows.sample(row)
            sample.request.report(sample)

    def _most_urgent(self, behind: Ints, count: int) -> Ints:
        reported = self._rows.reported[behind]
        chosen = reported == 0
        chosen[np.argsort(reported - self._rows.drawn[behind], kind="stable")[:count]] = True
        urgent: Ints = behind[chosen]
        return urgent
