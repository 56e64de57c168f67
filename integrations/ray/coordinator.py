"""The actor that every handle of a pool talks to. It holds no engine, so it outlives those that do."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray

from integrations.ray.commands import Commands
from integrations.ray.dispatch import Dispatcher
from integrations.ray.fleet import Fleet, Plan
from integrations.ray.member import LostError
from integrations.ray.pieces import Piece, Seeds
from integrations.ray.push import Push
from integrations.ray.record import Call, Stamp, Step, Unchanged
from rollout import StateError
from weight_sync import Manifest

_STATS_SECONDS = 2  # after which an actor is reported as it last was
_REMEMBERED_TOKENS = 1024


class Coordinator:
    async def start(self, plan: Plan) -> None:
        self._fleet, self._seeds = Fleet(plan), Seeds(plan.options.get("random_seed"))
        self._record, self._work = self._fleet.record, Dispatcher(self._fleet)
        self._commands = Commands(self._fleet, self._work)
        self._pushes: dict[str, Push] = {}
        self._awake: set[str] = set()  # the tokens of the blocks that are open
        self._waking = asyncio.Lock()
        # An interrupted caller ends a push or a block at once, and Ray may deliver the end before the beginning.
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)
        await self._fleet.start()

    async def shutdown(self) -> None:
        await self._fleet.shutdown()

    # Requests

    async def serve(self, pieces: Sequence[Piece]) -> list[Any]:
        self._prepare(pieces)
        return await self._work.run(pieces)

    async def stream(self, pieces: Sequence[Piece]) -> AsyncIterator[Any]:
        """None once the call is taken in, and then each result as it comes."""
        self._prepare(pieces)
        async with self._work.running(pieces) as tasks:
            results = asyncio.as_completed(tasks)
            yield None
            for coming in results:
                group = await coming
                if group:  # a call without prompts has an empty one
                    yield group

    def _prepare(self, pieces: Sequence[Piece]) -> None:
        status = self._record.status
        if status.paused and status.released:  # no engine is asked until it continues
            raise StateError(f"the pool is released ({', '.join(status.released)}): call resume_memory_occupation()")
        if any(piece.needs_seed for piece in pieces):
            seed = self._seeds.next()
            for piece in pieces:
                piece.seed_from(seed)

    async def abort(self, rid: str, within: float) -> None:
        self._work.abort(jobs := self._work.named(rid, within))
        await self._work.ended(jobs)

    async def ask_one(self, method: str, *arguments: Any) -> Any:
        fleet = self._fleet
        for _ in range(fleet.plan.max_restarts + 1):
            await fleet.until(lambda: fleet.serving)
            with suppress(LostError):
                return await fleet.serving[0].call(method, *arguments, seconds=fleet.plan.timeout)
        raise RuntimeError(f"every actor that was asked to {method} was lost")

    # Commands

    async def control(self, call: Call, in_flight: str = "in_place") -> list[Any]:
        """A command that leaves nothing but the status. Returns the result of each actor."""
        return await self._commands.run(call, {}, in_flight)

    async def release(self, tags: Any, keep_weights: bool) -> int:
        def check() -> None:
            """Or the idle actors would release, and the busy ones refuse."""
            if self._work.jobs and not self._record.status.paused:
                raise StateError(
                    "the pool is generating, so its memory is in use: wait for the requests, "
                    "or first call pause_generation('retract') or abort_request(abort_all=True)"
                )

        def remember(_: object) -> None:
            self._record.write(["(discarded)"], call)

        call = Call("release_memory_occupation", (tags, keep_weights))
        return sum(await self._commands.run(call, {}, "in_place", None if keep_weights else remember, check))

    async def wake(self, token: str) -> None:
        async with self._waking:
            if token not in self._ended:
                await self.control(Call("resume_memory_occupation"))
                self._awake.add(token)

    async def rest(self, token: str) -> None:
        async with self._waking:
            self._ended.append(token)
            was_last = self._awake == {token}
            self._awake.discard(token)
            if was_last:
                await self.control(Call("release_memory_occupation", (["kv_cache"],)), "wait")

    async def update(self, method: str, source: Any, options: Mapping[str, Any]) -> int:
        """`source` is a folder, or pairs of a name and a tensor."""
        call = await _call(method, source)

        def remember(stamps: frozenset[Stamp]) -> None:
            if call.folder is None:
                self._record.write(dict(source), call)
            else:
                self._record.write_all(*_steps(call, stamps))

        return int((await self._commands.run(call, options, options["in_flight"], remember))[0])

    async def load_adapter(
        self, method: str, name: str, sources: Sequence[Any], in_flight: str, check_base: bool
    ) -> None:
        call = await _call(method, name, *sources, source=1)

        def remember(stamps: frozenset[Stamp]) -> None:
            # A new actor loads its adapters before the weights that they were made for.
            self._record.adapters[name] = _steps(replace(call, options={"check_base": False}), stamps)

        disturbs = in_flight if name in list(self._record.adapters) else "in_place"
        await self._commands.run(call, {"in_flight": in_flight, "check_base": check_base}, disturbs, remember)

    async def unload_adapter(self, name: str) -> None:
        call = Call("unload_lora_adapter", (name,))
        await self._commands.run(call, {}, "wait", lambda _: self._record.adapters.pop(name))

    # A push is a conversation with its sender, under a token of the sender's choice.

    async def open_push(self, token: str, manifest: Manifest, in_flight: str) -> Any:
        if token in self._ended:
            raise RuntimeError("this update is over: open a new one")
        self._pushes[token] = Push(self._fleet, self._work, self._commands, manifest, in_flight)
        return await self.push(token, "open")

    async def push(self, token: str, step: str, *arguments: Any) -> Any:
        return await self._pushes[token].step(step, *arguments)

    async def close_push(self, token: str) -> None:
        self._ended.append(token)
        push = self._pushes.get(token)
        if push is not None:
            await push.close()
            self._pushes.pop(token, None)

    # State

    async def version(self) -> int:
        return self._record.status.version

    async def seeds(self, state: Mapping[str, int] | None = None) -> dict[str, int]:
        self._seeds.state.update(state or {})
        return self._seeds.state

    async def stats(self) -> dict[str, Any]:
        fleet = self._fleet
        looks = asyncio.gather(*(member.look() for member in fleet.serving), return_exceptions=True)
        await asyncio.wait([looks], timeout=_STATS_SECONDS)
        live = [member.stats for member in fleet.serving]
        stats = summed(live, live[0] if live else fleet.places[0].stats)
        if not live:
            stats["state"] = "failed" if fleet.closed else "restarting"
        del stats["pid"], stats["visible_devices"]
        return {
            **stats,
            "waiting": stats["waiting"] + self._work.waiting,
            "restarts": fleet.restarts,
            "actors": [None if member.lost.done() else member.stats for member in fleet.places],
        }


def summed(engines: Sequence[Mapping[str, Any]], like: Mapping[str, Any]) -> dict[str, Any]:
    """The stats `like`, with the counts of these engines. Whatever a replica reports is a count."""
    stats = {**like, "replicas": [replica for engine in engines for replica in engine["replicas"]]}
    stats["waiting"] = sum(engine["waiting"] for engine in engines)
    for key, value in like["replicas"][0].items():
        parts = [engine[key] for engine in engines]
        if isinstance(value, Mapping):
            stats[key] = {**like[key], **{name: sum(part[name] for part in parts) for name in value}}
        else:
            stats[key] = sum(parts)
    return stats


async def _call(method: str, *arguments: Any, source: int = 0) -> Call:
    """Tensors are stored anew, because an object is lost with the process that stored it."""
    if isinstance(arguments[source], str):
        return Call(method, arguments, arguments[source])
    return Call(method, await asyncio.to_thread(ray.put, arguments))


def _steps(call: Call, stamps: frozenset[Stamp]) -> list[Step]:
    return [call] if call.folder is None else [call, Unchanged(call.folder, stamps)]
