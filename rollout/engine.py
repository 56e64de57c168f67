"""The engine as its users see it. docs/engine.md is the manual."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, TypeVar

import torch

from rollout import checks
from rollout.calls import waiting
from rollout.calls.collect import collect, collect_pooled, collect_scores
from rollout.calls.continuation import continuing_request
from rollout.calls.cost import check_result_size, is_slow_to_build, is_slow_to_read
from rollout.calls.generate import GenerateCall, Reply
from rollout.calls.intake import Intake
from rollout.calls.seeds import Seeds
from rollout.config import EngineOptions
from rollout.control import Control
from rollout.limits import MAX_WEIGHT_VALUES
from rollout.loop import Loop
from rollout.models.weights import Weights
from rollout.results import Rollouts
from rollout.start import Parts, start
from rollout.stats import snapshot
from rollout.types import Progress, Request, Sample
from rollout.update import check_sglang_options
from rollout.updater import Updater
from weight_sync.manifest import Manifest
from weight_sync.receiver import Update

T = TypeVar("T")

_SEEDED = {"seed": 0}  # stands for the options of a call that draws nothing


class RolloutEngine:
    """Generates from its own copy of a model's weights, beside a trainer. Any thread may call it.

    `model` is a hub name, a folder or a live transformers model. No option is required. With
    `process_group`, the ranks of that group make one engine together: see docs/scaling.md.
    """

    def __new__(cls, *arguments: Any, process_group: Any = None, **options: Any) -> RolloutEngine:
        if process_group is None or cls is not RolloutEngine:
            return super().__new__(cls)
        if not isinstance(process_group, torch.distributed.ProcessGroup):
            raise ValueError(f"process_group must be a group that this rank is in, not {process_group!r}")
        if process_group.size() == 1:
            return super().__new__(cls)
        engines = import_module("rollout.collective.engines")  # they derive from this class
        engine: RolloutEngine = object.__new__(
            engines.FollowingEngine if process_group.rank() else engines.LeadingEngine
        )
        return engine

    def __init__(self, model: Any, tokenizer: Any = None, *, process_group: Any = None, **options: Any) -> None:
        if process_group is not None and (process_group.size() > 1 or options.get("tp_size") not in (None, 1)):
            raise ValueError(f"{type(self).__name__} cannot run with this tp_size on a group of {process_group.size()}")
        parsed = EngineOptions.parse(options)
        self._assemble(start(model, tokenizer, parsed), parsed)

    def _assemble(self, parts: Parts, options: EngineOptions) -> None:
        self._parts, self._options = parts, options
        self._spec, self._weights, self._loop = parts.spec, parts.copies[0], parts.loop
        self._control = Control(self._loop, parts.copies)
        self._updater = Updater(self._control, parts, options)
        finalizer = weakref.finalize(self, _close, self._updater, self._loop)
        self._close: Callable[[], object] = partial(self._control.shut_down, finalizer)
        self._intake = Intake(parts, Seeds(self._options.random_seed), truncate=self._options.allow_auto_truncate)
        self._normalizes = parts.normalizes
        pads = (getattr(self.tokenizer, "pad_token_id", None), *parts.eos_ids, 0)
        self._pad_token_id = next(token for token in pads if token is not None and token < parts.spec.vocab_size)

    @property
    def tokenizer(self) -> Any | None:
        return self._intake.tokenizer and self._intake.tokenizer.inner

    def tokenize(
        self, prompt: Any, *, tools: Any = None, chat_template_kwargs: Mapping[str, Any] | None = None,
        image_data: Any = None, add_special_tokens: bool = True,
    ) -> list[int]:  # fmt: skip
        """The ids that `rollout` would make of this prompt. `add_special_tokens` is for a string's BOS and the like."""
        return self._intake.tokenize(prompt, tools, chat_template_kwargs, image_data, add_special_tokens)

    # Generating

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        """Draw `n` samples for each prompt: a string, a list of token ids or a list of chat messages."""
        request = self._intake.rollout_request(prompts, n, sampling)
        waiting.wait(self._loop_for(request), request)
        return self._collect(request.samples)

    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        make = partial(self._intake.rollout_request, prompts, n, sampling)
        request = await self._take_in(make, prompts, {**sampling, "n": n}, sampling=sampling)
        await waiting.async_wait(self._loop_for(request), request)
        return await _build(request, self._collect, request.samples)

    def iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Iterator[Rollouts]:
        """As `rollout`, but yields each group when its last sample has ended. Its `prompt_indices` say which it is."""
        request = self._intake.rollout_request(prompts, n, sampling)
        return waiting.stream(self._loop_for(request), request, self._collect, by_group=True)

    async def async_iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> AsyncIterator[Rollouts]:
        make = partial(self._intake.rollout_request, prompts, n, sampling)
        request = await self._take_in(make, prompts, {**sampling, "n": n}, sampling=sampling)
        return await waiting.async_stream(self._loop_for(request), request, self._collect, by_group=True)

    def continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        """A new batch, in which the aborted samples have gone on under the present weights. Other rows are the same."""
        request = continuing_request(self._intake, batch, finish_groups, rid)
        waiting.wait(self._loop_for(request), request)
        return batch.continued(self._collect(request.samples))

    async def async_continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        request = await asyncio.to_thread(continuing_request, self._intake, batch, finish_groups, rid)
        await waiting.async_wait(self._loop_for(request), request)
        return batch.continued(await _build(request, self._collect, request.samples))

    def _collect(self, samples: Sequence[Sample]) -> Rollouts:
        return collect(samples, self._intake, self._pad_token_id)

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
            return waiting.stream(
                self._loop_for(call.request), call.request, partial(self._chunk, call), coalesce=call.coalesce
            )
        waiting.wait(self._loop_for(call.request), call.request)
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
        make = partial(GenerateCall, self._intake, self._control.versions, prompt, sampling_params, input_ids, options)
        call = await self._take_in(make, prompt, sampling_params, input_ids, options, sampling=sampling_params)
        if checks.flag("stream", stream):
            return await waiting.async_stream(
                self._loop_for(call.request), call.request, partial(self._chunk, call), coalesce=call.coalesce
            )
        await waiting.async_wait(self._loop_for(call.request), call.request)
        return await _build(call.request, call.replies)

    def _loop_for(self, request: Request) -> Loop:
        check_result_size(request, self._spec.vocab_size)
        self._control.before_call()
        return self._loop

    async def _take_in(self, make: Callable[[], T], *arguments: Any, sampling: Any = _SEEDED) -> T:
        if not is_slow_to_read(*arguments):
            return make()
        self._loop.check_process()
        return await asyncio.to_thread(self._intake.seeds.reserve(make, sampling))

    def _chunk(self, call: GenerateCall, progress: Progress) -> Reply | None:
        """A method, so that a stream keeps its engine alive."""
        return call.chunk(progress)

    def logprobs(
        self, prompt_ids: Sequence[Sequence[int]], completion_ids: Sequence[Sequence[int]], temperature: float = 1.0,
        *, lora_path: Any = None, image_data: Any = None,
    ) -> list[list[float]]:  # fmt: skip
        """The logprob of each token of each completion, given its prompt."""
        request = self._intake.scoring_request(prompt_ids, completion_ids, temperature, lora_path, image_data)
        waiting.wait(self._loop_for(request), request)
        return collect_scores(request)

    async def async_logprobs(
        self, prompt_ids: Sequence[Sequence[int]], completion_ids: Sequence[Sequence[int]], temperature: float = 1.0,
        *, lora_path: Any = None, image_data: Any = None,
    ) -> list[list[float]]:  # fmt: skip
        arguments = prompt_ids, completion_ids, temperature, lora_path, image_data
        make = partial(self._intake.scoring_request, *arguments)
        request = await self._take_in(make, prompt_ids, completion_ids, {"image_data": image_data})
        await waiting.async_wait(self._loop_for(request), request)
        return await _build(request, collect_scores, request)

    # Scores and embeddings

    def score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        """A reward model's score of each prompt: a float, or a list of them for several labels."""
        return _scores(self._pool("score", prompts, options))

    async def async_score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return _scores(await self._async_pool("score", prompts, options))

    def encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        """An embedding model's vector for each prompt."""
        return collect_pooled(self._pool("encode", prompts, options), self._normalizes)

    async def async_encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        request = await self._async_pool("encode", prompts, options)
        return await _build(request, collect_pooled, request, self._normalizes)

    def _pool(self, task: str, prompts: Any, options: Mapping[str, Any]) -> Request:
        request = self._intake.pooling_request(task, prompts, options)
        waiting.wait(self._loop_for(request), request)
        if self._spec.task != "generate":
            self._control.rest()
        return request

    async def _async_pool(self, task: str, prompts: Any, options: Mapping[str, Any]) -> Request:
        make = partial(self._intake.pooling_request, task, prompts, options)
        request = await self._take_in(make, prompts, options)
        await waiting.async_wait(self._loop_for(request), request)
        return request

    # Adapters

    def load_lora_adapter(
        self, lora_name: str, lora_path: Any, *, in_flight: str = "wait", check_base: bool = True
    ) -> None:
        """Make a LoRA adapter resident: from a PEFT folder, a hub name, or a live PEFT model.

        If the name is taken, that adapter is replaced, and `in_flight` says what becomes of running samples.
        Without `check_base`, it goes on the engine's weights whatever it was made for.
        """
        self._updater.load_adapter(lora_name, lora_path, None, in_flight, check_base)

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: Mapping[str, torch.Tensor], config_dict: Mapping[str, Any],
        *, in_flight: str = "wait", check_base: bool = True,
    ) -> None:  # fmt: skip
        """The same from what PEFT would save."""
        self._updater.load_adapter(
            lora_name, tensors, checks.mapping("config_dict", config_dict), in_flight, check_base
        )

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Waits for the running samples."""
        self._control.unload_adapter(lora_name)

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
        with self._control.noting_refusals():
            check_sglang_options(load_format, flush_cache)
        return self._updater.from_tensors(named_tensors, weight_version, in_flight)

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        """Replace all weights with those of a folder or hub name, and return the new version."""
        return self._updater.from_disk(model_path, weight_version, in_flight)

    def init_weights_update_group(
        self, master_address: str, master_port: int | str, rank_offset: int, world_size: int,
        group_name: str = "weight_update_group", backend: str = "nccl",
    ) -> None:  # fmt: skip
        """Join, as rank `rank_offset`, the group that a trainer hosts in SGLang's way."""
        self._loop.state.check_alive()
        self._updater.join(master_address, master_port, rank_offset, world_size, group_name, backend)

    def update_weights_from_distributed(
        self, names: Sequence[str], dtypes: Sequence[str | torch.dtype], shapes: Sequence[Sequence[int]],
        group_name: str = "weight_update_group", flush_cache: bool = True, load_format: str | None = None,
        *, weight_version: int | str | None = None, in_flight: str = "wait",
    ) -> int:  # fmt: skip
        """Receive these tensors from the group's rank 0, write all or none, and return the new version."""
        tensors = self._updater.receive(names, dtypes, shapes, group_name, load_format)
        return self._updater.from_tensors(tensors, weight_version, in_flight)

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> None:
        self._updater.leave(group_name)

    def begin_weight_update(self) -> None:
        """Until `end_weight_update`, updates from tensors or a group are parts of one, and no part is served."""
        self._control.begin()

    def end_weight_update(self, weight_version: int | str | None = None) -> int:
        return self._control.end(weight_version)

    def fail_weight_update(self, reason: str, group_name: str | None = None) -> None:
        """Tell the engine of a call that was lost on its way, so that `end_weight_update` refuses to commit the rest.

        With `group_name`, that group is closed too, which frees a sender that is blocked in its broadcast.
        """
        self._updater.fail(reason, group_name)

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Update]:
        """The receiving end of `WeightSync`."""
        return self._updater.open(manifest, in_flight)

    @property
    def keeps_adapter_apart(self) -> bool:
        """For `WeightSync`: the engine shares the base of a PEFT model, so it cannot take merged weights."""
        return self._weights.keeps_adapter_apart

    def weights_checksum(self) -> str:
        """SHA-256 of the names and bytes of the weights, in the engine's dtype."""
        return self._control.read_weights(lambda weights: weights.checksum())

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The leading rows of a tensor, as nested lists."""
        checks.string("name", name)
        checks.integer("truncate_size", truncate_size, 1)

        def read(weights: Weights) -> torch.Tensor:
            rows = torch.atleast_1d(weights.read(name))[:truncate_size]
            if rows.numel() > MAX_WEIGHT_VALUES:
                raise ValueError(f"that is {rows.numel()} values, over {MAX_WEIGHT_VALUES}: lower truncate_size")
            return rows.to("cpu", copy=True)

        return [row.tolist() for row in self._control.read_weights(read)]  # by rows, so that other threads get a turn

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
        return snapshot(self._parts, self._control, self._options)

    def state_dict(self) -> dict[str, int]:
        """What makes calls without a seed go on the same way after a restart. It holds no weights."""
        return self._intake.seeds.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._intake.seeds.load_state_dict(state)

    def shutdown(self) -> None:
        """Free everything. Calls that are still waiting raise StateError."""
        self._close()

    def __reduce__(self) -> NoReturn:
        """Its tensors span reserved addresses, which pickle would copy. And `datasets` caches by a pickle's hash."""
        raise TypeError(
            "a RolloutEngine cannot be pickled or copied: to call it from other processes, use RolloutClient.launch()"
        )

    def __enter__(self) -> RolloutEngine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


async def _build(request: Request, build: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(build, *arguments) if is_slow_to_build(request) else build(*arguments)


def _scores(request: Request) -> list[Any]:
    return [row[0] if len(row) == 1 else row for row in collect_pooled(request)]


def _close(updater: Updater, loop: Loop) -> None:
    updater.close()
    loop.close()
