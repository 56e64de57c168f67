"""The back end whose core is in this process. Every other back end ends in this one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from rollout.api.backend import Call, ContinueCall, GenerateCall, LogprobsCall, PoolingCall, RolloutCall, StreamedCall
from rollout.api.collect import collect, collect_pooled, collect_scores
from rollout.api.continuation import continuing_request
from rollout.api.cost import check_result_size, is_slow_to_build, is_slow_to_read
from rollout.api.generate import Generation
from rollout.api.intake import Intake
from rollout.common.request import Request, Sample
from rollout.core import waiting
from rollout.core.engine_core import EngineCore
from rollout.core.seeds import Seeds
from rollout.results import Rollouts
from weight_sync.manifest import Manifest
from weight_sync.receiver import Update

_SEEDED = {"seed": 0}  # stands for the options of a call that needs no seed


class _Job(NamedTuple):
    request: Request
    result: Callable[[], Any]  # once the request has finished
    chunks: waiting.Chunks | None = None  # if it can be streamed


class LocalBackend:
    def __init__(self, core: EngineCore, seeds: Seeds) -> None:
        self.core = core
        self.parts = parts = core.parts
        self.loop = parts.loop
        self.intake = Intake(parts, seeds, truncate=core.options.allow_auto_truncate)
        pads = (getattr(self.tokenizer, "pad_token_id", None), *parts.eos_ids, 0)
        self._pad_token_id = next(token for token in pads if token is not None and token < parts.spec.vocab_size)
        self._commands: dict[str, Callable[..., Any]] = {
            "tokenize": self.intake.tokenize,
            "load_lora_adapter": core.updater.load_adapter,
            "load_lora_adapter_from_tensors": core.updater.load_adapter_from_tensors,
            "unload_lora_adapter": core.weights.unload_adapter,
            "release_memory_occupation": core.memory.release,
            "resume_memory_occupation": core.memory.resume,
            "weight_version": lambda: core.versions.current,
            "update_weight_version": core.weights.rename_version,
            "update_weights_from_tensor": core.updater.from_tensors,
            "update_weights_from_disk": core.updater.from_disk,
            "init_weights_update_group": core.updater.join,
            "update_weights_from_distributed": core.updater.from_group,
            "destroy_weights_update_group": core.updater.leave,
            "begin_weight_update": core.weights.begin_transaction,
            "end_weight_update": core.weights.commit_transaction,
            "fail_weight_update": core.updater.fail,
            "weights_checksum": core.weights.checksum,
            "get_weights_by_name": core.weights.leading_rows,
            "pause_generation": core.generation.pause,
            "continue_generation": core.generation.unpause,
            "abort_request": core.generation.abort,
            "flush_cache": core.generation.flush,
            "stats": core.stats,
            "state_dict": seeds.state_dict,
            "load_state_dict": seeds.load_state_dict,
        }

    @property
    def tokenizer(self) -> Any | None:
        return self.intake.tokenizer and self.intake.tokenizer.inner

    def submit(self, call: Call) -> Any:
        job = self._read(call)
        self._admit(job)
        waiting.wait(self.loop, job.request)
        if self.parts.spec.task != "generate":
            self.core.generation.rest()
        return job.result()

    async def async_submit(self, call: Call) -> Any:
        job = await self._async_read(call)
        self._admit(job)
        await waiting.async_wait(self.loop, job.request)
        return await asyncio.to_thread(job.result) if is_slow_to_build(job.request) else job.result()

    def stream(self, call: StreamedCall) -> Iterator[Any]:
        job = self._read(call)
        assert job.chunks is not None
        self._admit(job)
        return waiting.stream(self.loop, job.request, job.chunks, keep=self)

    async def async_stream(self, call: StreamedCall) -> AsyncIterator[Any]:
        job = await self._async_read(call)
        assert job.chunks is not None
        self._admit(job)
        return await waiting.async_stream(self.loop, job.request, job.chunks, keep=self)

    def command(self, name: str, /, **arguments: Any) -> Any:
        return self._commands[name](**arguments)

    def awake(self) -> AbstractContextManager[None]:
        return self.core.memory.awake()

    def open_update(self, manifest: Manifest, in_flight: str) -> AbstractContextManager[Update]:
        return self.core.updater.open(manifest, in_flight)

    def shutdown(self) -> None:
        self.core.close()

    def _read(self, call: Call) -> _Job:
        match call:
            case RolloutCall():
                request = self.intake.rollout_request(*call)
                groups = waiting.Chunks(self._collect, by_group=True)
                return _Job(request, partial(self._collect, request.samples), groups)
            case ContinueCall():
                request = continuing_request(self.intake, *call)
                return _Job(request, partial(self._collect, request.samples))
            case GenerateCall():
                generation = Generation(self.intake, self.core.versions, *call)
                chunks = waiting.Chunks(generation.chunk, coalesce=generation.coalesce)
                return _Job(generation.request, generation.replies, chunks)
            case LogprobsCall():
                request = self.intake.scoring_request(**call._asdict())
                return _Job(request, partial(collect_scores, request, bool(call.top_logprobs_num)))
            case PoolingCall():
                request = self.intake.pooling_request(*call)
                return _Job(request, partial(collect_pooled, request, call.task, self.parts.normalizes))

    async def _async_read(self, call: Call) -> _Job:
        """On a thread, if it would hold up the event loop."""
        if not is_slow_to_read(call._asdict()):
            return self._read(call)
        self.loop.check_process()
        sampling: Any = _SEEDED
        if isinstance(call, RolloutCall):
            sampling = call.sampling
        elif isinstance(call, GenerateCall):
            sampling = call.sampling_params
        return await asyncio.to_thread(self.intake.seeds.reserve(partial(self._read, call), sampling))

    def _admit(self, job: _Job) -> None:
        check_result_size(job.request, self.parts.spec.vocab_size)
        self.core.memory.before_call()

    def _collect(self, samples: Sequence[Sample]) -> Rollouts:
        return collect(samples, self.intake, self._pad_token_id)
