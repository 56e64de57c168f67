"""Whether the engine works. An engine that is paused, released or without weights is healthy."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollout.api.engine import RolloutEngine
from rollout.core.stats import EngineStats
from rollout.errors import StateError
from rollout.server import probes
from rollout.server.errors import BusyError
from rollout.server.threads import in_thread

_PROBE_SECONDS = 20


def _computes(stats: EngineStats) -> bool:
    return stats["state"] == "ready" and not stats["updating"]


class Health:
    def __init__(self, engine: RolloutEngine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._stuck: tuple[int, float] | None = None  # the step count of an engine with work, and since when
        self._probe: asyncio.Task[Exception | None] | None = None
        self._probe_blockers = 0

    def check(self) -> str:
        """The engine's state. Raises if it has failed, or has had work for too long without a step."""
        stats, now = self._engine.stats(), time.monotonic()
        if stats["state"] in ("failed", "shut down"):
            raise BusyError(f"the engine's state is {stats['state']!r}; restart the server")
        if not _computes(stats) or not stats["running"]:
            self._stuck = None
        elif self._stuck is None or self._stuck[0] != stats["steps"]:
            self._stuck = stats["steps"], now
        elif now - self._stuck[1] > self._timeout:
            raise BusyError(f"the engine has stalled: no step for {now - self._stuck[1]:.0f} s")
        return str(stats["state"])

    async def check_by_generating(self) -> str:
        """An idle engine must also draw a token, or score or embed one."""
        stats = self._engine.stats()
        if _computes(stats) and not (stats["running"] or stats["waiting"] or self._probe_blockers):
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(self._run_probe())
            probe, deadline = self._probe, time.monotonic() + _PROBE_SECONDS
            while not probe.done() and _computes(self._engine.stats()):  # a pause or an update may overtake it
                if time.monotonic() > deadline:
                    raise BusyError(f"the engine computed no token in {_PROBE_SECONDS} s")
                await asyncio.wait([probe], timeout=0.1)
            if not probe.done():
                probe.cancel()
            elif not probe.cancelled() and (error := probe.result()) is not None:
                raise BusyError(f"the engine cannot compute: {error}")
        return self.check()

    @asynccontextmanager
    async def without_probes(self) -> AsyncIterator[None]:
        """For calls that need an idle engine, and must not fail over a health check."""
        self._probe_blockers += 1
        try:
            probe = self._probe
            if probe is not None and (probe.cancel() or probe.cancelled()):
                await asyncio.wait([probe])
                # The engine lists the probe until its step has ended. An empty abort waits for just that.
                await in_thread(self._engine.abort_request, "")
            yield
        finally:
            self._probe_blockers -= 1

    async def _run_probe(self) -> Exception | None:
        try:
            await probes.probe(self._engine)
        except Exception as error:
            return None if isinstance(error, StateError) else error  # `check` judges the state
        return None
