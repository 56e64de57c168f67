"""Hands pieces to actors as they have room. One coroutine owns each piece until its one result, so none comes twice."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count, takewhile
from typing import Any

from integrations.ray.affinity import Homes, prefixes
from integrations.ray.fleet import Fleet
from integrations.ray.member import LostError, Member
from integrations.ray.pieces import Piece
from integrations.ray.replies import ClosedError

_HOME_BONUS = 0.25  # of its rows: how much fuller than the others an actor may be, and still get a later turn


class Job:
    def __init__(self, piece: Piece, held: bool) -> None:
        self.piece, self.held = piece, held
        # The engine refuses a request id twice, and the pieces of a call share theirs. `logprobs` takes none.
        self.rid = None if piece.method == "logprobs" else uuid.uuid4().hex
        self.aborted: asyncio.Future[None] = asyncio.Future()
        self.wanted = True
        self.member: Member | None = None


class Dispatcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._homes = fleet, Homes()
        self.jobs: set[Job] = set()
        self._queue: OrderedDict[Job, asyncio.Future[Member]] = OrderedDict()
        self._named: dict[str, set[Job]] = {}  # by the callers' request ids
        self._doomed: OrderedDict[str, float] = OrderedDict()  # ids that were aborted before they came, and until when
        self._holds = self._turns = 0
        self._task = asyncio.create_task(self._hand_out())

    @property
    def waiting(self) -> int:
        return sum(job.piece.samples for job in self.jobs if job.member is None)

    async def run(self, pieces: Sequence[Piece]) -> list[Any]:
        """All the results, or the first error once the other pieces have stopped."""
        async with self.running(pieces) as tasks:
            return await asyncio.shield(asyncio.gather(*tasks))

    @asynccontextmanager
    async def running(self, pieces: Sequence[Piece]) -> AsyncIterator[list[asyncio.Task[Any]]]:
        """A task for each piece of a call. If the block is left by an error, they are stopped."""
        self._fleet.check_open()
        names = {name for piece in pieces for name in piece.names}
        taken = [name for name in names if name in self._named]
        if taken:
            raise ValueError(f"rid {min(taken)!r} belongs to a request that is still running")
        jobs = [Job(piece, held=self._holds > 0) for piece in pieces]
        self.jobs.update(jobs)
        for job in jobs:
            for name in job.piece.names:
                self._named.setdefault(name, set()).add(job)
        doomed = {name for name in names if self._doomed.pop(name, 0) > time.monotonic()}
        self.abort([job for job in jobs if doomed.intersection(job.piece.names)])
        complete = count(1)

        async def counted(job: Job) -> Any:
            # To its engine, a piece is one group, so all that `finish_groups` gets there is its check.
            result = await self._see_through(job)
            enough = job.piece.arguments.get("finish_groups")
            if enough is not None and result and not result.aborted_rows and next(complete) == enough:
                self.abort(jobs)
            return result

        tasks = [asyncio.create_task(counted(job)) for job in jobs]
        try:
            yield tasks
        except BaseException:
            for job in jobs:
                job.wanted = False
            self.abort(jobs)
            await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))
            raise

    def named(self, rid: str, within: float) -> list[Job]:
        """If there is none, the next request of that name is aborted, should it come in time."""
        jobs, now = list(self._named.get(rid, ())), time.monotonic()
        if within and not jobs:
            while self._doomed and next(iter(self._doomed.values())) <= now:
                self._doomed.popitem(last=False)
            self._doomed[rid] = now + within
            self._doomed.move_to_end(rid)
        return jobs

    def abort(self, jobs: Collection[Job]) -> None:
        """Those in the queue go to an engine at once, which ends them without a token."""
        for job in jobs:
            if not job.aborted.done():
                job.aborted.set_result(None)
            if job in self._queue:
                self._queue.move_to_end(job, last=False)
        if jobs:
            self._fleet.notify()

    async def ended(self, jobs: Collection[Job]) -> None:
        """Of those that an abort can reach."""
        named = {job for job in jobs if job.rid is not None}
        await self._fleet.until(lambda: self.jobs.isdisjoint(named))

    @asynccontextmanager
    async def exclusive(self, in_flight: str) -> AsyncIterator[list[Member]]:
        """For a command: the actors that serve, with none joining and no piece handed out meanwhile."""
        fleet = self._fleet

        def ready() -> bool:
            settled = in_flight != "wait" or fleet.record.status.paused or all(job.held for job in self.jobs)
            return settled and bool(fleet.serving)

        with self.holding(in_flight):
            while True:
                await fleet.until(ready)  # outside the lock, which a restart needs for the samples to finish
                async with fleet.lock:
                    if ready():
                        self._turns += 1
                        try:
                            doomed = set(self.jobs) if in_flight == "abort" else set()
                            yield fleet.serving
                            self.abort(doomed)
                        finally:
                            self._turns -= 1
                        break
        await self.ended(doomed)

    @contextmanager
    def holding(self, in_flight: str) -> Iterator[None]:
        """While a command waits for the requests so far, newer ones wait for it."""
        self._holds += in_flight == "wait"
        try:
            yield
        finally:
            self._holds -= in_flight == "wait"
            for job in () if self._holds else self.jobs:
                job.held = False
            self._fleet.notify()

    async def _see_through(self, job: Job) -> Any:
        try:
            for attempt in range(self._fleet.plan.max_restarts + 1):
                member = await self._queue_up(job, first=attempt > 0)
                try:
                    return await self._attempt(job, member) if job.wanted else None
                except LostError as error:
                    reason = error
                except ValueError as error:
                    job.piece.blame(error)
                    raise
                finally:
                    member.load -= job.piece.samples
                    job.member = None
            raise RuntimeError(f"prompt {job.piece.index}: {attempt + 1} actors were lost while they ran it: {reason}")
        finally:
            self.jobs.remove(job)
            for name in job.piece.names:
                self._named[name].remove(job)
                if not self._named[name]:
                    del self._named[name]
            self._fleet.notify()

    async def _attempt(self, job: Job, member: Member) -> Any:
        method, arguments = job.piece.method, job.piece.arguments
        if job.rid is None:
            if job.aborted.done():
                raise RuntimeError("the call was aborted, and logprobs have no partial result")
            return await member.call("serve", method, arguments)

        async def forward_abort() -> None:
            await asyncio.wait([job.aborted])
            with suppress(LostError):
                await member.call("abort", job.rid)

        forwarding = asyncio.create_task(forward_abort())
        try:
            if job.aborted.done():
                await forwarding
            return await member.call("serve", method, {**arguments, "rid": job.rid})
        finally:
            forwarding.cancel()

    async def _queue_up(self, job: Job, first: bool) -> Member:
        self._fleet.check_open()
        placed: asyncio.Future[Member] = asyncio.Future()
        # Aborted jobs may pass where all others wait, so they stay ahead even of one that is run again.
        ahead = [] if job.aborted.done() or not first else [*takewhile(lambda each: each.aborted.done(), self._queue)]
        self._queue[job] = placed
        if first or job.aborted.done():
            for each in (job, *ahead):
                self._queue.move_to_end(each, last=False)
        self._fleet.notify()
        return await placed

    async def _hand_out(self) -> None:
        try:
            while True:
                await self._fleet.until(lambda: self._queue and self._takers(next(iter(self._queue))))
                job, placed = self._queue.popitem(last=False)
                job.member = self._choose(job)
                job.member.load += job.piece.samples
                placed.set_result(job.member)
                await asyncio.sleep(0)  # so that it is sent before the next is placed
        except ClosedError as error:
            for placed in self._queue.values():
                placed.set_exception(error)

    def _takers(self, job: Job) -> list[Member]:
        if not job.wanted:  # it is not sent, so it need not wait for a restart
            return self._fleet.places
        if job.aborted.done():
            return self._fleet.serving
        if job.held or self._turns or self._fleet.record.status.paused:
            return []
        return [member for member in self._fleet.serving if _fullness(member) < 1]

    def _choose(self, job: Job) -> Member:
        places, hashes = self._fleet.places, prefixes(job.piece.prompt)
        place = self._homes.find(hashes)
        home = None if place is None else places[place]
        member = min(self._takers(job), key=lambda each: _fullness(each) - _HOME_BONUS * (each is home))
        self._homes.note(hashes, places.index(member))
        return member


def _fullness(member: Member) -> float:
    return float(member.load / member.stats["max_running_requests"])
