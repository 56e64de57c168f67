"""Keeps every place of the pool filled. An actor serves only once it has been brought to the record."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from integrations.ray.member import LostError, Member
from integrations.ray.placement import Placement
from integrations.ray.record import Record, Unchanged
from integrations.ray.replies import ClosedError

logger = logging.getLogger("rollout")

_SHUTDOWN_SECONDS = 10


@dataclass(frozen=True)
class Plan:
    model: str
    tokenizer: Any
    options: Mapping[str, Any]
    placement: Placement
    max_restarts: int
    timeout: float
    start_timeout: float


class Fleet:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.record = plan, Record()
        self.lock = asyncio.Lock()  # held while the engines may differ from the record, and while one is brought to it
        self.places: list[Member] = []  # a lost one stays until its successor serves
        self.restarts = 0
        self._launched: set[Member] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self.closed: str | None = None  # why

    @property
    def serving(self) -> list[Member]:
        return [member for member in self.places if not member.lost.done()]

    def notify(self) -> None:
        """Something that an `until` may wait for has changed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, holds: Callable[[], object]) -> None:
        while self.closed is None and not holds():
            await self._changed.wait()
        self.check_open()

    def check_open(self) -> None:
        if self.closed is not None:
            raise ClosedError(f"{self.closed}; create a new one")

    async def start(self) -> None:
        """A first start is not repeated: what fails then is a bad option or a missing file, as a rule."""
        members = [self._launch(index) for index in range(len(self.plan.placement.bundles))]
        try:
            stamps = await asyncio.gather(*map(self._start, members))
        except LostError as error:
            raise RuntimeError(f"an actor could not start, or found no room in its bundle: {error}") from None
        self.record.write_all(Unchanged(self.plan.model, frozenset(stamps)))
        self.places = members
        self._keepers = [asyncio.create_task(self._keep(index)) for index in range(len(members))]

    async def ask(self, members: Sequence[Member], name: str, *arguments: Any) -> dict[Member, Any]:
        """The result or the error of a command, from each that lives through it."""
        replies = await asyncio.gather(*(each.command(name, *arguments) for each in members), return_exceptions=True)
        answers = {m: r for m, r in zip(members, replies, strict=True) if not isinstance(r, LostError)}
        if answers:
            return answers
        raise LostError(str(replies[0]))

    async def shutdown(self) -> None:
        """The engines first end the processes that they have started."""
        farewells = [member.command("shutdown", seconds=_SHUTDOWN_SECONDS) for member in self.serving]
        self._close("the pool is shut down")
        await asyncio.gather(*farewells, return_exceptions=True)
        self._kill()

    def _close(self, reason: str) -> None:
        self.closed = self.closed or reason
        for keeper in self._keepers:
            keeper.cancel()
        self.notify()

    def _kill(self) -> None:
        for member in self._launched:
            member.lose(str(self.closed))

    def _launch(self, index: int) -> Member:
        member = Member(self.plan.placement.actor_options(index), self.plan.timeout, self.notify)
        self._launched = {member, *(each for each in self._launched if not each.lost.done())}
        return member

    async def _start(self, member: Member) -> Any:
        plan = self.plan
        arguments = plan.model, plan.tokenizer, plan.options
        stamp, member.receiver_info = await member.command("start", *arguments, seconds=plan.start_timeout)
        await member.look()
        return stamp

    async def _keep(self, index: int) -> None:
        member, failures = self.places[index], 0
        while True:
            if member is self.places[index]:
                failures = 0
                await member.watch()
            logger.warning("Actor %d of the pool is lost: %s", index, member.lost.result())
            if failures == self.plan.max_restarts:
                break
            member, failures = self._launch(index), failures + 1
            try:
                await self._replace(index, member)
            except Exception as error:
                member.lose(str(error))
        self._close(f"the pool has failed: actor {index} is lost after {failures} restarts ({member.lost.result()})")
        self._kill()

    async def _replace(self, index: int, member: Member) -> None:
        await self._start(member)
        async with self.lock:
            await member.command("restore", self.record.steps(), self.record.status, seconds=self.plan.start_timeout)
            self.places[index] = member
            self.restarts += 1
            self.notify()
