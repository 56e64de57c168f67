"""An engine beside a model that is being trained: kept on its weights, and out of its memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from integrations.engine_options import check_engine, own_options
from integrations.metrics import StepMetrics
from integrations.prompting import prompting_for
from rollout import RolloutClient, RolloutEngine, Rollouts
from weight_sync import WeightSync


class Bridge:
    """Under a sharded model or with a server, all ranks create it together, and call `push` together."""

    def __init__(
        self,
        trainer: Any,
        given: Any,
        engine_options: Mapping[str, Any],
        sync_options: Mapping[str, Any],
        release: bool,
        metrics: StepMetrics,
    ) -> None:
        """`given` is an engine, a client, a URL, or None for one of its own. It shuts down only what it has made."""
        self.prompting = prompting_for(trainer)
        self._release = release
        self._metrics = metrics
        self._adapter = sync_options.get("adapter")
        self._version: int | None = None
        with ExitStack() as stack:
            self.engine = given
            if given is None:
                options = {"enable_lora": "adapter" in sync_options, **own_options(trainer, engine_options)}
                named = options.get("tokenizer_path") or options.get("skip_tokenizer_init")
                tokenizer = options.pop("tokenizer", None if named else self.prompting.processing_class)
                self.engine = stack.enter_context(RolloutEngine(trainer.model_wrapped, tokenizer, **options))
            elif isinstance(given, str):
                self.engine = stack.enter_context(RolloutClient(given, os.environ.get("ROLLOUT_API_KEY")))
            self._sync = stack.enter_context(WeightSync(trainer.model_wrapped, self.engine, **sync_options))
            stats = self.engine.stats()
            if given is not None:
                check_engine(trainer, stats)
                self.prompting.adopt(self.engine)
            self._opened = stack.pop_all()
        self._device = torch.device(stats["device"])
        self._was_ready = not stats["released"]

    def push(self, version: int) -> None:
        if isinstance(self.engine, RolloutEngine) and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the optimizer's kernels are not the push's time
        with self._metrics.timing("sync_seconds"):
            self._version = self._sync.push(version)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Calls within one block share their prefix cache."""
        with ExitStack() as stack:
            if self._release:
                with self._metrics.timing("handover_seconds"):
                    stack.enter_context(self.engine.awake())
            yield
            with self._metrics.timing("handover_seconds"):
                stack.close()

    def rollout(self, prompts: Sequence[Any], n: int, sampling: Mapping[str, Any]) -> Rollouts:
        """Within `awake`, like `logprobs`."""
        with self._metrics.timing("generate_seconds"):
            batch: Rollouts = self.engine.rollout(prompts, n, **{"lora_path": self._adapter, **sampling})
        if "abort" in batch.finish_reasons:
            raise RuntimeError("someone else has aborted the trainer's samples, by a pause, an update or abort_request")
        others = {version for row in batch.weight_versions for version in (*row[:1], *row[-1:])} - {self._version}
        if others:
            raise RuntimeError(
                f"the engine drew from weights of version {min(others)}, and the trainer last pushed {self._version}: "
                "it has been restarted, or someone else updates it"
            )
        self._metrics.totals["tokens"] += sum(map(len, batch.completion_ids))
        return batch

    def logprobs(self, prompt_ids: Any, completion_ids: Any, temperature: float, **media: Any) -> list[list[float]]:
        with self._metrics.timing("generate_seconds"):
            scores: list[list[float]] = self.engine.logprobs(
                prompt_ids, completion_ids, temperature, lora_path=self._adapter, **media
            )
        return scores

    def close(self, tidy: bool) -> None:
        """If `tidy`, an engine of the user's that was ready to generate is left so."""
        with self._opened:
            if tidy and self._release and self._was_ready:
                self.engine.resume_memory_occupation()
