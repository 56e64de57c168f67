"""The engine as its users see it. docs/engine.md is the manual."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch

from rollout import checks
from rollout.calls import waiting
from rollout.calls.collect import collect, collect_scores
from rollout.calls.generate import GenerateCall, Reply
from rollout.calls.intake import Intake
from rollout.calls.seeds import Seeds
from rollout.config import EngineOptions
from rollout.control import Control
from rollout.models.checkpoint import Checkpoint
from rollout.models.spec import ModelSpec, read_spec
from rollout.results import Rollouts
from rollout.start import start
from rollout.types import Progress
from rollout.update import Versions, gather_tensors
from weight_sync.manifest import Manifest
from weight_sync.receiver import Update


class RolloutEngine:
    """Generates from its own copy of a model's weights, beside a trainer. Any thread may call it.

    `model` is a hub name, a folder or a live transformers model. No option is required.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        self._options = EngineOptions.parse(options)
        parts = start(model, tokenizer, self._options)
        self._spec, self._weights, self._loop = parts.spec, parts.weights, parts.loop
        self._close = weakref.finalize(self, self._loop.close)
        self._control = Control(self._loop, self._weights)
        seeds = Seeds(self._options.random_seed)
        self._intake = Intake(
            parts.tokenizer, parts.spec.vocab_size, parts.context, parts.eos_ids, seeds,
            truncate=self._options.allow_auto_truncate,
        )  # fmt: skip
        self._model = {key: parts.config.get(key) for key in ("model_type", "architectures")}
        pads = (getattr(self.tokenizer, "pad_token_id", None), *parts.eos_ids, 0)
        self._pad_token_id = next(token for token in pads if token is not None and token < parts.spec.vocab_size)

    @property
    def tokenizer(self) -> Any | None:
        return self._intake.tokenizer and self._intake.tokenizer.inner

    def tokenize(
        self, prompt: Any, *, tools: Any = None, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids that `rollout` would make of this prompt."""
        return self._intake.encode(prompt, tools, chat_template_kwargs).tolist()

    # Generating

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        """Draw `n` samples for each prompt: a string, a list of token ids or a list of chat messages."""
        request = self._intake.rollout_request(prompts, n, sampling)
        waiting.wait(self._loop, request)
        return collect(request, self._intake.tokenizer, self._pad_token_id)

    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        request = self._intake.rollout_request(prompts, n, sampling)
        await waiting.async_wait(self._loop, request)
        return collect(request, self._intake.tokenizer, self._pad_token_id)

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | Iterator[Reply]:
        """SGLang's call: a dict for one sample, a list for several, and with `stream` an iterator of growing dicts."""
        call = GenerateCall(self._intake, self._control.versions, prompt, sampling_params, input_ids, options)
        if checks.flag("stream", stream):
            return waiting.stream(self._loop, call.request, partial(self._chunk, call), call.coalesce)
        waiting.wait(self._loop, call.request)
        return call.replies()

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | AsyncIterator[Reply]:
        call = GenerateCall(self._intake, self._control.versions, prompt, sampling_params, input_ids, options)
        if checks.flag("stream", stream):
            return await waiting.async_stream(self._loop, call.request, partial(self._chunk, call), call.coalesce)
        await waiting.async_wait(self._loop, call.request)
        return call.replies()

    def _chunk(self, call: GenerateCall, progress: Progress) -> Reply | None:
        """A method, so that a stream keeps its engine alive."""
        return call.chunk(progress)

    def logprobs(
        self, prompt_ids: Sequence[Sequence[int]], completion_ids: Sequence[Sequence[int]], temperature: float = 1.0
    ) -> list[list[float]]:
        """The logprob of each token of each completion, given its prompt."""
        request = self._intake.scoring_request(prompt_ids, completion_ids, temperature)
        waiting.wait(self._loop, request)
        return collect_scores(request)

    async def async_logprobs(
        self, prompt_ids: Sequence[Sequence[int]], completion_ids: Sequence[Sequence[int]], temperature: float = 1.0
    ) -> list[list[float]]:
        request = self._intake.scoring_request(prompt_ids, completion_ids, temperature)
        await waiting.async_wait(self._loop, request)
        return collect_scores(request)

    # Memory

    def release_memory_occupation(self, tags: Sequence[str] | None = None, keep_weights: bool = True) -> int:
        """Free "kv_cache", "weights" and "cuda_graph" (by default all), and return the bytes freed.

        The weights wait in host memory. Without `keep_weights`, a full update must come before generating.
        """
        return self._control.release(tags, keep_weights)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._control.resume(tags)

    def awake(self) -> AbstractContextManager[None]:
        """Resumes everything on entry, and releases the KV cache when the outermost block ends."""
        return self._control.awake()

    # Weights

    @property
    def weight_version(self) -> int:
        return self._control.versions.current

    def update_weight_version(self, new_version: int | str, abort_all_requests: bool = True) -> int:
        """Call the present weights by another version, and return its number."""
        return self._control.rename_version(new_version, abort_all_requests)

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        load_format: None = None,
        flush_cache: bool = True,
        *,
        weight_version: int | str | None = None,
        in_flight: str = "wait",
    ) -> int:
        """Write whole tensors by their Hugging Face names, all or none, and return the new version.

        `flush_cache` is there for SGLang's callers: changed weights always empty the prefix cache.
        """
        if load_format is not None:
            raise ValueError(f"load_format={load_format!r} is not supported; pass named tensors")
        checks.flag("flush_cache", flush_cache)
        Versions.check(weight_version)
        bucket = gather_tensors(named_tensors, self._weights.tied)
        manifest = Manifest({name: tuple(tensor.shape) for name, tensor in bucket}, full=False)
        with self.open_update(manifest, in_flight) as update:
            update.write(bucket)
            return update.commit(weight_version)

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        """Replace all weights with those of a folder or hub name, and return the new version."""
        Versions.check(weight_version)
        checks.string("model_path", os.fspath(model_path) if isinstance(model_path, os.PathLike) else model_path)
        checkpoint = Checkpoint(self._options.hub.find_folder(model_path, weights=True))
        spec = read_spec(checkpoint.config, self._options.json_model_override_args)
        manifest = checkpoint.manifest(spec.tied)
        self._weights.check_manifest(manifest)
        for field in dataclasses.fields(ModelSpec):
            if field.compare and getattr(spec, field.name) != getattr(self._spec, field.name):
                raise ValueError(f"{model_path} is another model than the engine's: they differ in {field.name}")
        # Read twice, so that a bad value in the last file cannot cost the weights that are being served.
        for bucket in checkpoint.buckets():
            self._weights.check_values(bucket)
        with self.open_update(manifest, in_flight) as update:
            for bucket in checkpoint.buckets():
                update.write(bucket)
            return update.commit(weight_version)

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Update]:
        """The receiving end of `WeightSync`, and of the two methods above."""
        return cast("AbstractContextManager[Update]", self._control.update(manifest, in_flight))

    def weights_checksum(self) -> str:
        """SHA-256 of the names and bytes of the weights, in the engine's dtype."""
        with self._loop.turn():
            self._loop.state.check_weights()
            return self._weights.checksum()

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The leading rows of a tensor, as nested lists."""
        checks.string("name", name)
        checks.integer("truncate_size", truncate_size, 1)
        with self._loop.turn():
            self._loop.state.check_weights()
            return self._weights.read(name)[:truncate_size].tolist()

    # Control

    def pause_generation(self, mode: str = "abort") -> None:
        """Stop computing; new requests wait.

        "abort" ends every request, "retract" requeues the running ones to be recomputed, and "in_place" freezes them.
        """
        self._control.pause(mode)

    def continue_generation(self) -> None:
        self._control.proceed()

    def abort_request(self, rid: str | None = None, abort_all: bool = False, *, within: float = 0) -> None:
        """End a request, whose caller then gets the tokens so far.

        An unknown `rid` does nothing, unless its request arrives `within` so many seconds.
        """
        self._control.abort(rid, abort_all, within)

    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running samples are not disturbed."""
        self._control.flush()

    def stats(self) -> dict[str, Any]:
        """A snapshot that never waits for a step, and works in every state."""
        state, scheduler, runner = self._loop.state, self._loop.scheduler, self._loop.runner
        pool, page_size = scheduler.pool, runner.cache.tensor.shape[4]
        return {
            "state": state.name,
            "paused": state.paused,
            "released": sorted(state.released),
            "weight_version": self.weight_version,
            "weight_label": self._control.versions.label(self.weight_version),
            "waiting": self._loop.waiting,  # first, because samples move on from here meanwhile
            "running": scheduler.running,
            **dataclasses.asdict(scheduler.counters),
            "pages": {"size": page_size, "total": pool.size, "held": pool.held, "cached": pool.cached},
            "bytes": {
                "weights": self._weights.mapped,
                "kv_cache": runner.cache.region.mapped,
                "workspace": runner.workspace.mapped,
            },
            **self._model,
            "vocab_size": self._spec.vocab_size,
            "max_total_tokens": runner.cache.max_pages * page_size,
            "max_running_requests": scheduler.max_running,
            "device": str(runner.device),
            "dtype": str(self._weights.dtype).removeprefix("torch."),
            "context_length": self._intake.context,
            "attention_backend": runner.backend,
            "graph_sizes": list(runner.graph_sizes),
        }

    def state_dict(self) -> dict[str, int]:
        """What makes calls without a seed go on the same way after a restart. It holds no weights."""
        return self._intake.seeds.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._intake.seeds.load_state_dict(state)

    def shutdown(self) -> None:
        """Free everything. Calls that are still waiting raise StateError."""
        self._close()

    def __enter__(self) -> RolloutEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
