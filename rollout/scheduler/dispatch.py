"""Which replica runs a group.

A group is promised to a replica when it arrives, but stays here until that one is about to start on it. So a replica
that runs dry can still take it over.
"""

from __future__ import annotations

from collections.abc import Sequence

from rollout.common.request import Request, Sample
from rollout.scheduler.queue import WaitingQueue, group_name, groups_of
from rollout.scheduler.scheduler import Scheduler

# The replica with a prompt's prefix is chosen while its load is within this many samples, or a quarter, of the least.
_SLACK = 32


class Dispatcher:
    """Called under one lock. It only reads a scheduler that another thread is running."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = schedulers
        self._promised = {scheduler: WaitingQueue() for scheduler in schedulers}

    def __len__(self) -> int:
        return sum(map(len, self._promised.values()))

    def add(self, request: Request) -> None:
        if len(self._schedulers) == 1:
            self._schedulers[0].add(request)
            return
        for samples in groups_of(request):
            self._promised[self._choose(samples[0])].add(samples)

    def supply(self, scheduler: Scheduler) -> None:
        """From that scheduler's thread: give it what it can start on now."""
        while len(self) and scheduler.has_room and (queue := self._source(scheduler)):
            group = queue.head if queue is self._promised[scheduler] else queue.tail
            scheduler.waiting.add([queue.pop(group) for _ in range(len(group.samples))])

    def abort(self, samples: Sequence[Sample]) -> None:
        for queue in self._promised.values():
            queue.abort(samples)

    def _load(self, scheduler: Scheduler) -> int:
        return scheduler.load + len(self._promised[scheduler])

    def _choose(self, sample: Sample) -> Scheduler:
        name = group_name(sample)
        loads = {scheduler: self._load(scheduler) for scheduler in self._schedulers}
        for scheduler, queue in self._promised.items():
            if name in queue or name in scheduler.waiting:
                return scheduler
        first, least = self._schedulers[0], min(loads.values())
        most = least + max(min(_SLACK, first.max_running // 2), least // 4)
        keys = first.prefix_keys(sample)
        return min((s for s in loads if loads[s] <= most), key=lambda s: (-len(s.pool.index.match(keys)), loads[s]))

    def _source(self, taker: Scheduler) -> WaitingQueue | None:
        if self._promised[taker]:
            return self._promised[taker]
        owner = max((scheduler for scheduler, queue in self._promised.items() if queue), key=self._load)
        queue = self._promised[owner]
        if owner.is_full:
            return queue
        # The owner will come to it soon, so it moves only if that evens the loads and loses no cached prefix.
        if self._load(taker) + len(queue.tail.samples) >= self._load(owner):
            return None
        keys = taker.prefix_keys(queue.tail.first)
        return queue if len(taker.pool.index.match(keys)) >= len(owner.pool.index.match(keys)) else None
