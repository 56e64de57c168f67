"""An engine beside a model that is being trained: kept on its weights, and out of its memory."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rollout import RolloutClient, RolloutEngine, Rollouts
from weight_sync import WeightSync


class Bridge:
    """Under a sharded model or with a server, all ranks create it together, and call `push` together."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        engine: Any,
        engine_options: Mapping[str, Any],
        sync_options: Mapping[str, Any],
        release: bool,
    ) -> None:
        """`engine` is an engine, a client, a URL, or None for one of its own. It shuts down only what it has made."""
        self.totals: Counter[str] = Counter()
        self._release, self._adapter = release, sync_options.get("adapter")
        self._version: int | None = None
        with ExitStack() as stack:
            if engine is None:
                engine = stack.enter_context(RolloutEngine(model, tokenizer, **engine_options))
            elif isinstance(engine, str):
                engine = stack.enter_context(RolloutClient(engine, os.environ.get("ROLLOUT_API_KEY")))
            self.engine = engine
            self._sync = stack.enter_context(WeightSync(model, engine, **sync_options))
            self._opened, self._device = stack.pop_all(), torch.device(engine.stats()["device"])
        self._was_ready = not engine.stats()["released"]

    def push(self, version: int) -> None:
        if isinstance(self.engine, RolloutEngine) and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the optimizer's kernels are not the push's time
        with self._timing("sync_seconds"):
            self._version = self._sync.push(version)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Calls within one block share their prefix cache."""
        with ExitStack() as stack:
            if self._release:
                with self._timing("handover_seconds"):
                    stack.enter_context(self.engine.awake())
            yield
            with self._timing("handover_seconds"):
                stack.close()

    def rollout(self, prompts: Sequence[Any], n: int, sampling: Mapping[str, Any]) -> Rollouts:
        with self.awake(), self._timing("generate_seconds"):
            batch: Rollouts = self.engine.rollout(prompts, n, **{"lora_path": self._adapter, **sampling})
        if "abort" in batch.finish_reasons:
            raise RuntimeError("someone else has aborted the trainer's samples, by a pause, an update or abort_request")
        others = {version for row in batch.weight_versions for version in (*row[:1], *row[-1:])} - {self._version}
        if others:
            raise RuntimeError(
                f"the engine drew from weights of version {min(others)}, and the trainer last pushed {self._version}: "
                "it has been restarted, or someone else updates it"
            )
        self.totals["tokens"] += sum(map(len, batch.completion_ids))
        return batch

    def logprobs(self, prompt_ids: Any, completion_ids: Any, temperature: float, image_data: Any) -> list[list[float]]:
        with self.awake(), self._timing("generate_seconds"):
            scores: list[list[float]] = self.engine.logprobs(
                prompt_ids, completion_ids, temperature, lora_path=self._adapter, image_data=image_data
            )
        return scores

    def close(self, tidy: bool) -> None:
        """If `tidy`, an engine of the user's that was ready to generate is left so."""
        with self._opened:
            if tidy and self._release and self._was_ready:
                self.engine.resume_memory_occupation()

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.totals[name] += time.perf_counter() - start  # type: ignore[assignment]
