"""One copy of the model at work: a scheduler, a runner, and the steps in flight between them."""

from __future__ import annotations

from collections import deque

from rollout.common.request import Request
from rollout.errors import OutOfMemoryError
from rollout.runner.pending import PendingStep
from rollout.runner.runner import Runner
from rollout.scheduler.scheduler import Scheduler


class Replica:
    def __init__(self, scheduler: Scheduler, runner: Runner, lead: int) -> None:
        """`lead` steps are launched beyond the one whose result is awaited."""
        self.scheduler, self.runner, self._lead = scheduler, runner, lead
        self.in_flight: deque[PendingStep] = deque()
        # Guarded by the loop's lock.
        self.busy = False
        self.cancelled: set[Request] = set()

    def step(self, may_launch: bool) -> OutOfMemoryError | None:
        """Launch a step, or else take in the result of one. Returns the error if there is no room to work in."""
        if len(self.in_flight) <= self._lead and may_launch:
            try:
                self.runner.wake()
            except OutOfMemoryError as error:
                return error
            plan = self.scheduler.plan()
            if plan is not None:
                launched = self.runner.launch(plan, self._catch_up)
                self.in_flight.append(launched)
                return None
        if self.in_flight:
            self._commit()
        return None

    def _commit(self) -> None:
        step = self.in_flight.popleft()
        self.scheduler.commit(step.plan, self.runner.result(step))

    def _catch_up(self) -> None:
        while self.in_flight:
            self._commit()

    def drop_cancelled(self) -> None:
        if self.cancelled:
            cancelled, self.cancelled = self.cancelled, set()
            self.scheduler.abort([sample for request in cancelled for sample in request.samples])

    def free_memory(self) -> None:
        """While the scheduler is idle: give up KV and workspace, which the next step maps again."""
        self.scheduler.forget_memory()
        self.runner.release(cache=True)
