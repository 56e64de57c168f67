"""The figures that rollouts add to a trainer's log."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TOTALS = ("generate_seconds", "sync_seconds", "handover_seconds", "tokens")


class StepMetrics:
    """This rank's, since the last log."""

    def __init__(self) -> None:
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.gaps: list[tuple[float, float]] = []  # (mean, largest)
        self.logged_step = 0

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.totals[name] += time.perf_counter() - start

    def flush(self, step: int) -> dict[str, float]:
        """The figures of the mean step. Counting then starts again."""
        steps = max(1, step - self.logged_step)
        figures = {f"rollout/{name}": self.totals[name] / steps for name in _TOTALS} if self.totals else {}
        if self.gaps:
            means, largest = torch.tensor(self.gaps).T
            figures |= {"rollout/logprob_gap": float(means.mean()), "rollout/logprob_gap_max": float(largest.max())}
        self.totals.clear()
        self.gaps.clear()
        self.logged_step = step
        return figures
