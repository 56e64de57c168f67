"""A started engine: its parts, and the commands on them. It ends at `close`, or when the last reference goes."""

from __future__ import annotations

import weakref

from rollout.common.options import EngineOptions
from rollout.core.generation_commands import GenerationCommands
from rollout.core.loop import Loop
from rollout.core.memory_commands import MemoryCommands
from rollout.core.shield import Shield
from rollout.core.start import Parts
from rollout.core.stats import EngineStats, snapshot
from rollout.core.updater import Updater
from rollout.core.weight_commands import WeightCommands
from rollout.weights.update import Versions


class EngineCore:
    def __init__(self, parts: Parts, options: EngineOptions) -> None:
        self.parts = parts
        self.options = options
        self.versions = Versions()
        self._shield = Shield(parts.copies[0].device)
        parts.loop.on_end = self._shield.stop

        shared = parts.loop, parts.copies, self._shield, self.versions
        self.generation = GenerationCommands(*shared)
        self.memory = MemoryCommands(*shared)
        self.weights = WeightCommands(*shared)
        self.updater = Updater(self.weights, parts, options)
        self._finalizer = weakref.finalize(self, _close, self.updater, parts.loop)

    def stats(self) -> EngineStats:
        return snapshot(self.parts, self.versions, self.options)

    def close(self) -> None:
        if self.parts.loop.takes_commands:
            self._shield.run(self._finalizer)
            self._shield.join()
        else:
            self._finalizer()


def _close(updater: Updater, loop: Loop) -> None:
    updater.close()
    loop.close()
