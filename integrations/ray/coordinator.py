"""The actor that every handle of a pool talks to. It holds no engine, so it outlives those that do."""

from __future__ import annotations

import asyncio
import math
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
from integrations.ray.pieces import Piece
from integrations.ray.push import Push
from integrations.ray.record import Command, Stamp, Step, Unchanged
from rollout import StateError
from rollout.backend import Seeds, checks
from weight_sync import Manifest

_STATS_SECONDS = 2  # after which an actor is reported as it last was
_REMEMBERED_TOKENS = 1024


class Coordinator:
    async def start(self, plan: Plan) -> None:
        self._fleet = Fleet(plan)
        self._seeds = Seeds(plan.options.get("random_seed"), owner=0)  # those that one engine on rank 0 would choose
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

    async def ask_one(self, method: str, *arguments: Any) -> Any:
        fleet = self._fleet
        for _ in range(fleet.plan.max_restarts + 1):
            await fleet.until(lambda: fleet.serving)
            with suppress(LostError):
                return await fleet.serving[0].call(method, *arguments, seconds=fleet.plan.timeout)
        raise RuntimeError(f"every actor that was asked to {method} was lost")

    # Commands

    async def command(self, name: str, arguments: dict[str, Any]) -> Any:
        """Any method of the engine that makes no samples."""
        match name:
            case "stats":
                return await self._stats()
            case "weight_version":
                return self._record.status.version
            case "state_dict":
                return self._seeds.state_dict()
            case "load_state_dict":
                return self._seeds.load_state_dict(**arguments)
            case "release_memory_occupation":
                return await self._release(Command(name, arguments))
            case "update_weights_from_tensor" | "update_weights_from_disk":
                return await self._update(name, **arguments)
            case "load_lora_adapter" | "load_lora_adapter_from_tensors":
                return await self._load_adapter(name, **arguments)
            case "unload_lora_adapter":
                forget = self._record.adapters.pop
                return await self._commands.run(
                    Command(name, arguments), {}, "wait", lambda _: forget(arguments["lora_name"])
                )
            case "abort_request" if isinstance(arguments["rid"], str) and arguments["abort_all"] is False:
                jobs = self._work.named(arguments["rid"], checks.number("within", arguments["within"], 0, math.inf))
                self._work.abort(jobs)
                return await self._work.ended(jobs)
        # The others leave nothing but the status.
        aborts = name == "abort_request" or arguments.get("mode") == "abort" or arguments.get("abort_all_requests")
        in_flight = "abort" if aborts else "wait" if arguments.get("mode") == "wait" else "in_place"
        results = await self._commands.run(Command(name, arguments), {}, in_flight)
        if name == "weights_checksum" and len(set(results)) > 1:
            raise RuntimeError(f"the actors hold different weights, with the checksums {results}")
        return results[0]

    async def _release(self, command: Command) -> int:
        def check() -> None:
            """Or the idle actors would release, and the busy ones refuse."""
            if self._work.jobs and not self._record.status.paused:
                raise StateError(
                    "the pool is generating, so its memory is in use: wait for the requests, "
                    "or first call pause_generation('retract') or abort_request(abort_all=True)"
                )

        def remember(_: object) -> None:
            self._record.write(["(discarded)"], command)

        keeps = command.arguments["keep_weights"]
        return sum(await self._commands.run(command, {}, "in_place", None if keeps else remember, check))

    async def wake(self, token: str) -> None:
        async with self._waking:
            if token not in self._ended:
                await self.command("resume_memory_occupation", {})
                self._awake.add(token)

    async def rest(self, token: str) -> None:
        async with self._waking:
            self._ended.append(token)
            was_last = self._awake == {token}
            self._awake.discard(token)
            if was_last:
                await self._commands.run(Command("release_memory_occupation", {"tags": ["kv_cache"]}), {}, "wait")

    async def _update(self, method: str, weight_version: Any, in_flight: str, **arguments: Any) -> int:
        command = await _stored(method, arguments, arguments.get("model_path"))

        def remember(stamps: frozenset[Stamp]) -> None:
            if command.folder is None:
                self._record.write(dict(arguments["named_tensors"]), command)
            else:
                self._record.write_all(*_steps(command, stamps))

        options = {"weight_version": weight_version, "in_flight": in_flight}
        return int((await self._commands.run(command, options, in_flight, remember))[0])

    async def _load_adapter(self, method: str, in_flight: str, check_base: bool, **arguments: Any) -> None:
        name = arguments["lora_name"]
        command = await _stored(method, arguments, arguments.get("lora_path"))

        def remember(stamps: frozenset[Stamp]) -> None:
            # A new actor loads its adapters before the weights that they were made for.
            self._record.adapters[name] = _steps(replace(command, options={"check_base": False}), stamps)

        disturbs = in_flight if name in list(self._record.adapters) else "in_place"
        await self._commands.run(command, {"in_flight": in_flight, "check_base": check_base}, disturbs, remember)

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

    async def _stats(self) -> dict[str, Any]:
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


async def _stored(method: str, arguments: Mapping[str, Any], folder: str | None) -> Command:
    """Tensors are stored anew, because an object is lost with the process that stored it."""
    return Command(method, await asyncio.to_thread(ray.put, arguments) if folder is None else arguments, folder)


def _steps(command: Command, stamps: frozenset[Stamp]) -> list[Step]:
    return [command] if command.folder is None else [command, Unchanged(command.folder, stamps)]
