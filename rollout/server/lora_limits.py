"""SGLang's --max-loaded-loras and --max-lora-rank. The engine itself keeps any number of adapters, of any rank."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rollout.api.engine import RolloutEngine
from rollout.common.options import EngineOptions
from rollout.server.settings import Settings
from rollout.weights.folder import read_json
from rollout.weights.hub import Hub
from weight_sync.manifest import Manifest, factor_names


class LoraLimits:
    def __init__(self, engine: RolloutEngine, settings: Settings) -> None:
        self._engine = engine
        self._limit = settings.max_loaded_loras
        self._max_rank = settings.max_lora_rank
        self._pinned: set[str] = set()
        self._last_use: dict[str, float] = {}
        if self._limit is None and self._max_rank is None:
            return
        options = EngineOptions.parse(settings.engine_options)
        self._hub, first = Hub.of(options), options.lora_paths or {}
        if self._limit is not None and len(first) > self._limit:
            raise ValueError(f"--lora-paths names {len(first)} adapters, more than --max-loaded-loras {self._limit}")
        for path in first.values():
            self.check_folder(path)

    def note_use(self, names: Iterable[str]) -> None:
        for name in self._last_use.keys() & names:
            self._last_use[name] = time.monotonic()

    def check_folder(self, path: Any) -> None:
        """What is malformed, here and below, is left for the engine to name."""
        if self._max_rank is not None and isinstance(path, str) and path:
            file = self._hub.find_folder(path, weights=False) / "adapter_config.json"
            if file.exists():
                self.check_config(read_json(file))

    def check_config(self, config: Any) -> None:
        if isinstance(config, Mapping):
            pattern = config.get("rank_pattern")
            self._check_ranks([config.get("r"), *(pattern.values() if isinstance(pattern, Mapping) else ())])

    def check_manifest(self, manifest: Manifest) -> None:
        adapter = manifest.adapter or {}
        for module in adapter.get("scales", ()):
            experts = adapter.get("stacks", {}).get(module, {}).get("experts", 1)
            self._check_ranks([rows // experts for rows in manifest.shapes.get(factor_names(module)[0], ())[:1]])

    def _check_ranks(self, ranks: list[Any]) -> None:
        rank = max((rank for rank in ranks if isinstance(rank, int | float)), default=0)
        if self._max_rank is not None and rank > self._max_rank:
            raise ValueError(f"the adapter has rank {rank}, over the limit of {self._max_rank} (--max-lora-rank)")

    @contextmanager
    def loading(self, name: Any, pinned: bool = False) -> Iterator[None]:
        """Around a load. After it, the adapters that were used longest ago are unloaded, as far as they must be."""
        if self._limit is not None and sum(other in self._pinned for other in self._others(name)) >= self._limit:
            raise ValueError(f"the {self._limit} adapters that --max-loaded-loras allows are all pinned: unload one")
        yield
        if name not in self._engine.stats()["adapters"]:  # a push that was given up
            return
        self._pinned = self._pinned | {name} if pinned else self._pinned - {name}
        others = self._others(name)
        self._last_use = {**{other: self._last_use.get(other, 0) for other in others}, name: time.monotonic()}
        if self._limit is not None:
            unpinned = sorted(set(others) - self._pinned, key=lambda other: (self._last_use.get(other, 0), other))
            for other in unpinned[: max(len(others) + 1 - self._limit, 0)]:
                with suppress(ValueError):  # another call has unloaded it meanwhile
                    self._engine.unload_lora_adapter(other)

    def _others(self, name: Any) -> list[str]:
        return [other for other in self._engine.stats()["adapters"] if other and other != name]
