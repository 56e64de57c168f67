"""The engine as its users see it. docs/engine.md is the manual."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

from rollout.api.collect import collect, collect_pooled, collect_scores
from rollout.api.continuation import continuing_request
from rollout.api.cost import check_result_size, is_slow_to_build, is_slow_to_read
from rollout.api.generate import GenerateCall, Reply
from rollout.api.intake import Intake
from rollout.api.process_group.backend import ProcessGroupBackend
from rollout.api.process_group.dispatch import collective, forwarded
from rollout.common import checks
from rollout.common.limits import MAX_WEIGHT_VALUES
from rollout.common.options import EngineOptions
from rollout.common.request import Progress, Request, Sample
from rollout.core import waiting
from rollout.core.engine_core import EngineCore
from rollout.core.loop import Loop
from rollout.core.seeds import Seeds
from rollout.core.start import start
from rollout.core.stats import EngineStats
from rollout.models.parameters import Weights
from rollout.results import Rollouts
from rollout.weights.update import check_sglang_options
from weight_sync.deadline import spawn
from weight_sync.manifest import Manifest
from weight_sync.receiver import Update

T = TypeVar("T")

_SEEDED = {"seed": 0}  # stands for the options of a call that draws nothing


class RolloutEngine:
    """Generates from its own copy of a model's weights, beside a trainer. Any thread may call it.

    `model` is a hub name, a folder or a live transformers model. No option is required. With
    `process_group`, the ranks of that group make one engine together. Each may then call a `forwarded` method by
    itself, and all must call a `collective` one.
    """

    _group: ProcessGroupBackend | None = None

    def __init__(self, model: Any, tokenizer: Any = None, *, process_group: Any = None, **options: Any) -> None:
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise ValueError(f"process_group must be a group that this rank is in, not {process_group!r}")
        if process_group is not None and process_group.size() > 1:
            self._join(process_group, model, tokenizer, options)
            return
        if process_group is not None and options.get("tp_size") not in (None, 1):
            raise ValueError(f"{type(self).__name__} cannot run with this tp_size on a group of 1")
        parsed = EngineOptions.parse(options)
        self._attach(EngineCore(start(model, tokenizer, parsed), parsed), Seeds(parsed.random_seed))

    def _join(self, process_group: Any, model: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._group = group = ProcessGroupBackend(process_group, model, tokenizer, options, RolloutEngine._on_core)
        if group.core is not None:
            self._attach(group.core, Seeds(group.core.options.random_seed))
        weakref.finalize(self, spawn, group.leave).atexit = False
        group.finish_start(self, model)

    @classmethod
    def _on_core(cls, core: EngineCore, seeds: Seeds) -> RolloutEngine:
        """Another engine on the same weights and batch, through which rank 0 serves one rank."""
        engine = cls.__new__(cls)
        engine._attach(core, seeds)
        return engine

    def _attach(self, core: EngineCore, seeds: Seeds) -> None:
        self._core = core
        self._parts = parts = core.parts
        self._loop = parts.loop
        self._weights = parts.copies[0]
        self._intake = Intake(parts, seeds, truncate=core.options.allow_auto_truncate)
        pads = (getattr(self.tokenizer, "pad_token_id", None), *parts.eos_ids, 0)
        self._pad_token_id = next(token for token in pads if token is not None and token < parts.spec.vocab_size)

    @property
    def tokenizer(self) -> Any | None:
        if self._group is not None and self._group.rank:
            return self._group.tokenizer
        return self._intake.tokenizer and self._intake.tokenizer.inner

    @forwarded
    def tokenize(
        self,
        prompt: Any,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_data: Any = None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """The ids that `rollout` would make of this prompt. `add_special_tokens` is for a string's BOS and the like."""
        return self._intake.tokenize(prompt, tools, chat_template_kwargs, image_data, add_special_tokens)

    # Generating

    @forwarded
    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        """Draw `n` samples for each prompt: a string, a list of token ids or a list of chat messages."""
        request = self._intake.rollout_request(prompts, n, sampling)
        waiting.wait(self._loop_for(request), request)
        return self._collect(request.samples)

    @forwarded
    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        make = partial(self._intake.rollout_request, prompts, n, sampling)
        request = await self._take_in(make, prompts, {**sampling, "n": n}, sampling=sampling)
        await waiting.async_wait(self._loop_for(request), request)
        return await _build(request, self._collect, request.samples)

    @forwarded
    def iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Iterator[Rollouts]:
        """As `rollout`, but yields each group when its last sample has ended. Its `prompt_indices` say which it is."""
        request = self._intake.rollout_request(prompts, n, sampling)
        return waiting.stream(self._loop_for(request), request, self._collect, by_group=True)

    @forwarded
    async def async_iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> AsyncIterator[Rollouts]:
        make = partial(self._intake.rollout_request, prompts, n, sampling)
        request = await self._take_in(make, prompts, {**sampling, "n": n}, sampling=sampling)
        return await waiting.async_stream(self._loop_for(request), request, self._collect, by_group=True)

    @forwarded
    def continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        """A new batch, in which the aborted samples have gone on under the present weights. Other rows are the same."""
        request = continuing_request(self._intake, batch, finish_groups, rid)
        waiting.wait(self._loop_for(request), request)
        return batch.continued(self._collect(request.samples))

    @forwarded
    async def async_continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        request = await asyncio.to_thread(continuing_request, self._intake, batch, finish_groups, rid)
        await waiting.async_wait(self._loop_for(request), request)
        return batch.continued(await _build(request, self._collect, request.samples))

    def _collect(self, samples: Sequence[Sample]) -> Rollouts:
        return collect(samples, self._intake, self._pad_token_id)

    @forwarded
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
        call = GenerateCall(self._intake, self._core.versions, prompt, sampling_params, input_ids, options)
        if checks.flag("stream", stream):
            return waiting.stream(
                self._loop_for(call.request), call.request, partial(self._chunk, call), coalesce=call.coalesce
            )
        waiting.wait(self._loop_for(call.request), call.request)
        return call.replies()

    @forwarded
    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | AsyncIterator[Reply]:
        make = partial(GenerateCall, self._intake, self._core.versions, prompt, sampling_params, input_ids, options)
        call = await self._take_in(make, prompt, sampling_params, input_ids, options, sampling=sampling_params)
        if checks.flag("stream", stream):
            return await waiting.async_stream(
                self._loop_for(call.request), call.request, partial(self._chunk, call), coalesce=call.coalesce
            )
        await waiting.async_wait(self._loop_for(call.request), call.request)
        return await _build(call.request, call.replies)

    def _loop_for(self, request: Request) -> Loop:
        check_result_size(request, self._parts.spec.vocab_size)
        self._core.memory.before_call()
        return self._loop

    async def _take_in(self, make: Callable[[], T], *arguments: Any, sampling: Any = _SEEDED) -> T:
        if not is_slow_to_read(*arguments):
            return make()
        self._loop.check_process()
        return await asyncio.to_thread(self._intake.seeds.reserve(make, sampling))

    def _chunk(self, call: GenerateCall, progress: Progress) -> Reply | None:
        """A method, so that a stream keeps its engine alive."""
        return call.chunk(progress)

    @forwarded
    def logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
    ) -> list[list[float]]:
        """The logprob of each token of each completion, given its prompt."""
        request = self._intake.scoring_request(prompt_ids, completion_ids, temperature, lora_path, image_data)
        waiting.wait(self._loop_for(request), request)
        return collect_scores(request)

    @forwarded
    async def async_logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
    ) -> list[list[float]]:
        arguments = prompt_ids, completion_ids, temperature, lora_path, image_data
        make = partial(self._intake.scoring_request, *arguments)
        request = await self._take_in(make, prompt_ids, completion_ids, {"image_data": image_data})
        await waiting.async_wait(self._loop_for(request), request)
        return await _build(request, collect_scores, request)

    # Scores and embeddings

    @forwarded
    def score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        """A reward model's score of each prompt: a float, or a list of them for several labels."""
        return _scores(self._pool("score", prompts, options))

    @forwarded
    async def async_score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return _scores(await self._async_pool("score", prompts, options))

    @forwarded
    def encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        """An embedding model's vector for each prompt."""
        return collect_pooled(self._pool("encode", prompts, options), self._parts.normalizes)

    @forwarded
    async def async_encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        request = await self._async_pool("encode", prompts, options)
        return await _build(request, collect_pooled, request, self._parts.normalizes)

    def _pool(self, task: str, prompts: Any, options: Mapping[str, Any]) -> Request:
        request = self._intake.pooling_request(task, prompts, options)
        waiting.wait(self._loop_for(request), request)
        if self._parts.spec.task != "generate":
            self._core.generation.rest()
        return request

    async def _async_pool(self, task: str, prompts: Any, options: Mapping[str, Any]) -> Request:
        make = partial(self._intake.pooling_request, task, prompts, options)
        request = await self._take_in(make, prompts, options)
        await waiting.async_wait(self._loop_for(request), request)
        return request

    # Adapters

    @collective
    def load_lora_adapter(
        self, lora_name: str, lora_path: Any, *, in_flight: str = "wait", check_base: bool = True
    ) -> None:
        """Make a LoRA adapter resident: from a PEFT folder, a hub name, or a live PEFT model.

        If the name is taken, that adapter is replaced, and `in_flight` says what becomes of running samples.
        Without `check_base`, it goes on the engine's weights whatever it was made for.
        """
        self._core.updater.load_adapter(lora_name, lora_path, None, in_flight, check_base)

    @collective
    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: Mapping[str, torch.Tensor],
        config_dict: Mapping[str, Any],
        *,
        in_flight: str = "wait",
        check_base: bool = True,
    ) -> None:
        """The same from what PEFT would save."""
        self._core.updater.load_adapter(
            lora_name, tensors, checks.mapping("config_dict", config_dict), in_flight, check_base
        )

    @collective
    def unload_lora_adapter(self, lora_name: str) -> None:
        """Waits for the running samples."""
        self._core.weights.unload_adapter(lora_name)

    # Memory

    @collective
    def release_memory_occupation(self, tags: Sequence[str] | None = None, keep_weights: bool = True) -> int:
        """Free "kv_cache", "weights" and "cuda_graph" (by default all), and return the bytes freed.

        The weights wait in host memory. Without `keep_weights`, a full update must come before generating.
        """
        return self._core.memory.release(tags, keep_weights)

    @collective
    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._core.memory.resume(tags)

    def awake(self) -> AbstractContextManager[None]:
        """Resumes everything on entry, and releases the KV cache when the outermost block ends."""
        return self._core.memory.awake() if self._group is None else self._group.awake()

    # Weights

    @property
    def weight_version(self) -> int:
        if self._group is not None and self._group.rank:
            return self.stats()["weight_version"]
        return self._core.versions.current

    @collective
    def update_weight_version(self, new_version: int | str, abort_all_requests: bool = True) -> int:
        """Call the present weights by another version, and return its number."""
        return self._core.weights.rename_version(new_version, abort_all_requests)

    @collective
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
        with self._core.weights.noting_refusals():
            check_sglang_options(load_format, flush_cache)
        return self._core.updater.from_tensors(named_tensors, weight_version, in_flight)

    @collective
    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        """Replace all weights with those of a folder or hub name, and return the new version."""
        return self._core.updater.from_disk(model_path, weight_version, in_flight)

    @collective
    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int | str,
        rank_offset: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "nccl",
    ) -> None:
        """Join, as rank `rank_offset`, the group that a trainer hosts in SGLang's way."""
        self._loop.state.check_alive()
        self._core.updater.join(master_address, master_port, rank_offset, world_size, group_name, backend)

    @collective
    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[str | torch.dtype],
        shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group",
        flush_cache: bool = True,
        load_format: str | None = None,
        *,
        weight_version: int | str | None = None,
        in_flight: str = "wait",
    ) -> int:
        """Receive these tensors from the group's rank 0, write all or none, and return the new version."""
        tensors = self._core.updater.receive(names, dtypes, shapes, group_name, load_format)
        return self._core.updater.from_tensors(tensors, weight_version, in_flight)

    @collective
    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> None:
        self._core.updater.leave(group_name)

    @collective
    def begin_weight_update(self) -> None:
        """Until `end_weight_update`, updates from tensors or a group are parts of one, and no part is served."""
        self._core.weights.begin_transaction()

    @collective
    def end_weight_update(self, weight_version: int | str | None = None) -> int:
        return self._core.weights.commit_transaction(weight_version)

    @forwarded
    def fail_weight_update(self, reason: str, group_name: str | None = None) -> None:
        """Tell the engine of a call that was lost on its way, so that `end_weight_update` refuses to commit the rest.

        With `group_name`, that group is closed too, which frees a sender that is blocked in its broadcast.
        """
        self._core.updater.fail(reason, group_name)

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Update]:
        """The receiving end of `WeightSync`."""
        if self._group is not None:
            return self._group.open_update(manifest, in_flight)
        return self._core.updater.open(manifest, in_flight)

    @property
    def keeps_adapter_apart(self) -> bool:
        """For `WeightSync`: the engine shares the base of a PEFT model, so it cannot take merged weights."""
        return self._group is None and self._weights.keeps_adapter_apart

    @forwarded
    def weights_checksum(self) -> str:
        """SHA-256 of the names and bytes of the weights, in the engine's dtype."""
        return self._core.weights.read_weights(lambda weights: weights.checksum())

    @forwarded
    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The leading rows of a tensor, as nested lists."""
        checks.string("name", name)
        checks.integer("truncate_size", truncate_size, 1)

        def read(weights: Weights) -> torch.Tensor:
            rows = torch.atleast_1d(weights.read(name))[:truncate_size]
            if rows.numel() > MAX_WEIGHT_VALUES:
                raise ValueError(f"that is {rows.numel()} values, over {MAX_WEIGHT_VALUES}: lower truncate_size")
            return rows.to("cpu", copy=True)

        # By rows, so that other threads get a turn.
        return [row.tolist() for row in self._core.weights.read_weights(read)]

    # Control

    @collective
    def pause_generation(self, mode: str = "abort") -> None:
        """Stop computing; new requests wait.

        "abort" ends every request, "retract" requeues the running ones to be recomputed, and "in_place" freezes them.
        """
        self._core.generation.pause(mode)

    @collective
    def continue_generation(self) -> None:
        self._core.generation.unpause()

    @forwarded
    def abort_request(self, rid: str | None = None, abort_all: bool = False, *, within: float = 0) -> None:
        """End a request, whose caller then gets the tokens so far.

        An unknown `rid` does nothing, unless its request arrives `within` so many seconds.
        """
        self._core.generation.abort(rid, abort_all, within)

    @collective
    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running samples are not disturbed."""
        self._core.generation.flush()

    def stats(self) -> EngineStats:
        """A snapshot that never waits for a step, and works in every state."""
        return self._core.stats() if self._group is None else self._group.stats()

    @forwarded
    def state_dict(self) -> dict[str, int]:
        """What makes calls without a seed go on the same way after a restart. It holds no weights."""
        return self._intake.seeds.state_dict()

    @forwarded
    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._intake.seeds.load_state_dict(state)

    def shutdown(self) -> None:
        """Free everything. Calls that are still waiting raise StateError."""
        if self._group is None:
            self._core.close()
        else:
            self._group.leave()

    def __reduce__(self) -> NoReturn:
        """Its tensors span reserved addresses, which pickle would copy. And `datasets` caches by a pickle's hash."""
        raise TypeError(
            "a RolloutEngine cannot be pickled or copied: to call it from other processes, use RolloutClient.launch()"
        )

    def __enter__(self) -> RolloutEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._group is not None and exception[0] is not None:
            self._group.close()  # without waiting for the other ranks, which may be waiting for this one
        else:
            self.shutdown()


async def _build(request: Request, build: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(build, *arguments) if is_slow_to_build(request) else build(*arguments)


def _scores(request: Request) -> list[Any]:
    return [row[0] if len(row) == 1 else row for row in collect_pooled(request)]
