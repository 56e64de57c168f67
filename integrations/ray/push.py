"""The coordinator's side of a push. Each bucket is also kept on the host, for all whom the broadcast does not reach."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import ray

from integrations.ray.commands import Commands
from integrations.ray.dispatch import Dispatcher
from integrations.ray.fleet import Fleet
from integrations.ray.member import LostError, Member
from integrations.ray.record import Kept, Pushed
from weight_sync import BucketMeta, Manifest

logger = logging.getLogger("rollout")

_CLOSING_SECONDS = 0.1  # between two orders to leave the group, of which the first may overtake the one to join


class Push:
    """It has the pool's turn from `open` to `commit`, or until it is closed or its sender falls silent."""

    def __init__(self, fleet: Fleet, work: Dispatcher, commands: Commands, manifest: Manifest, in_flight: str) -> None:
        self._fleet, self._work, self._commands = fleet, work, commands
        self._manifest, self._in_flight = manifest, in_flight
        self._members: list[Member] = []
        self._buckets: list[Kept] = []
        self._steps: asyncio.Queue[tuple[str, Sequence[Any], asyncio.Future[Any]]] = asyncio.Queue()
        self._exclusive = AsyncExitStack()
        self._in_collective = False
        self._task = asyncio.create_task(self._run())

    async def step(self, name: str, *arguments: Any) -> Any:
        reply: asyncio.Future[Any] = asyncio.Future()
        self._steps.put_nowait((name, arguments, reply))
        await asyncio.wait([reply, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise self._task.exception() or RuntimeError("this update is over: open a new one")
        return reply.result()

    async def close(self) -> None:
        """A commit that has begun is finished, or the record would miss it."""
        if not self._members:  # it may wait for its turn for as long as samples run
            self._task.cancel()
        self._steps.put_nowait(("close", (), asyncio.Future()))
        while not self._task.done():
            if self._in_collective:  # in which the actors would wait for a sender that has been interrupted
                await self._leave()
            await asyncio.wait([self._task], timeout=_CLOSING_SECONDS)
        await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self) -> None:
        try:
            with self._work.holding(self._in_flight):
                async with self._exclusive:
                    name = ""
                    while name != "commit":
                        name, arguments, reply = await self._next()
                        reply.set_result(await getattr(self, f"_{name}")(*arguments))
        finally:
            self._buckets = []  # a sender that has died never closes its push

    async def _next(self) -> tuple[str, Sequence[Any], asyncio.Future[Any]]:
        seconds = self._fleet.plan.timeout
        try:
            return await asyncio.wait_for(self._steps.get(), seconds)
        except asyncio.TimeoutError:
            raise TimeoutError(f"the push was given up, because its sender was silent for {seconds} s") from None

    async def _open(self) -> tuple[list[Any], str | None]:
        """What the sender must know of each actor, and the name of the group that they are all in, if any."""
        self._members = await self._exclusive.enter_async_context(self._work.exclusive(self._in_flight))
        self._exclusive.push_async_callback(self._abandon)
        await self._all("open", self._manifest, self._in_flight)
        groups = {member.group for member in self._fleet.places}
        whole = len(groups) == 1 and self._members == self._fleet.places
        return [member.receiver_info for member in self._members], groups.pop() if whole else None

    async def _join(self, name: str, invitations: Sequence[Any]) -> bool:
        for member in self._members:
            member.group = name
        pairs = zip(self._members, invitations, strict=True)
        return await self._together([member.command("join", invitation) for member, invitation in pairs])

    async def _write(self, meta: BucketMeta, data: Any, broadcast: bool) -> bool:
        """Returns whether the group still stands."""
        # Stored anew, because an object is lost with the process that stored it, and trainers end too.
        kept: Kept = meta, await asyncio.to_thread(ray.put, data)
        self._buckets.append(kept)
        received = broadcast and await self._together([member.command("receive", kept) for member in self._members])
        await self._all("write", kept, received)
        return received

    async def _commit(self, version: int | str | None) -> int:
        pushed, record = Pushed(self._manifest, self._buckets), self._fleet.record
        try:
            answers = await self._fleet.ask(self._members, "commit", version)
        except LostError:  # all of them, so their successors get it from the host
            await self._exclusive.aclose()
            options = {"weight_version": version, "in_flight": self._in_flight}
            await self._commands.run(pushed, options, self._in_flight, lambda _: record.push(pushed))
            return record.status.version
        self._commands.conclude(answers, lambda _: record.push(pushed))
        number = record.status.version
        await self._exclusive.aclose()
        return number

    async def _close(self) -> None:
        raise RuntimeError("the update was closed without a commit")

    async def _abandon(self) -> None:
        with suppress(LostError):
            await self._fleet.ask(self._members, "close")

    async def _all(self, name: str, *arguments: Any) -> None:
        """A refusal ends the push. A lost actor does not: its successor is brought to the record."""
        with suppress(LostError):
            for answer in (await self._fleet.ask(self._members, name, *arguments)).values():
                if isinstance(answer, BaseException):
                    raise answer

    async def _together(self, parts: Sequence[Awaitable[None]]) -> bool:
        """Whether a collective succeeded. At the first failure all leave the group, so that none waits for the dead."""
        tasks = [*map(asyncio.ensure_future, parts)]
        self._in_collective = True
        try:
            await asyncio.gather(*tasks)
        except (LostError, ConnectionError, TimeoutError) as error:
            logger.warning("The broadcast of weights broke off, and the push goes on from host memory: %s", error)
            await asyncio.gather(self._leave(), *tasks, return_exceptions=True)
            return False
        finally:
            self._in_collective = False
        return True

    async def _leave(self) -> None:
        for member in self._members:
            member.group = None
        leaving = [member.call("leave", seconds=self._fleet.plan.timeout) for member in self._members]
        await asyncio.gather(*leaving, return_exceptions=True)
