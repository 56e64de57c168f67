"""The methods of an engine, written once over a `Backend`. docs/engine.md is the manual."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from rollout.api.backend import Backend, ContinueCall, GenerateCall, LogprobsCall, PoolingCall, RolloutCall
from rollout.common import checks
from rollout.common.generate_arguments import ARGUMENTS
from rollout.results import Rollouts

if TYPE_CHECKING:  # a client needs no torch
    import torch

    from rollout.core.stats import EngineStats

Reply = dict[str, Any]
Engine = TypeVar("Engine", bound="BaseEngine")


class BaseEngine:
    """What `RolloutEngine`, `RolloutClient` and `RolloutPool` have in common. Any thread may call it."""

    _backend: Backend

    @property
    def tokenizer(self) -> Any | None:
        return self._backend.tokenizer

    def tokenize(
        self,
        prompt: Any,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        """The ids that `rollout` would make of this prompt. `add_special_tokens` is for a string's BOS and the like."""
        return self._backend.command(
            "tokenize",
            prompt=prompt,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            image_data=image_data,
            video_data=video_data,
            audio_data=audio_data,
            add_special_tokens=add_special_tokens,
        )

    # Generating

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        """Draw `n` samples for each prompt: a string, a list of token ids or a list of chat messages."""
        return self._backend.submit(RolloutCall(prompts, n, sampling))

    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        return await self._backend.async_submit(RolloutCall(prompts, n, sampling))

    def iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Iterator[Rollouts]:
        """As `rollout`, but yields each group when its last sample has ended. Its `prompt_indices` say which it is."""
        return self._backend.stream(RolloutCall(prompts, n, sampling))

    async def async_iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> AsyncIterator[Rollouts]:
        return await self._backend.async_stream(RolloutCall(prompts, n, sampling))

    def continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        """A new batch, in which the aborted samples have gone on under the present weights. Other rows are the same."""
        rest = self._backend.submit(_continue_call(batch, finish_groups, rid))
        return batch.continued(rest)

    async def async_continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        rest = await self._backend.async_submit(_continue_call(batch, finish_groups, rid))
        return batch.continued(rest)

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
        call = _generate_call(prompt, sampling_params, input_ids, options)
        return self._backend.stream(call) if checks.flag("stream", stream) else self._backend.submit(call)

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Reply | list[Reply] | AsyncIterator[Reply]:
        call = _generate_call(prompt, sampling_params, input_ids, options)
        if checks.flag("stream", stream):
            return await self._backend.async_stream(call)
        return await self._backend.async_submit(call)

    def logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        top_logprobs_num: int = 0,
    ) -> Any:
        """The logprob of each token of each completion, given its prompt.

        With `top_logprobs_num` it is a pair: those, and for each token a dict of so many of the likeliest ids.
        """
        media = image_data, video_data, audio_data
        call = LogprobsCall(prompt_ids, completion_ids, temperature, lora_path, *media, top_logprobs_num)
        return self._backend.submit(call)

    async def async_logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        *,
        lora_path: Any = None,
        image_data: Any = None,
        video_data: Any = None,
        audio_data: Any = None,
        top_logprobs_num: int = 0,
    ) -> Any:
        media = image_data, video_data, audio_data
        call = LogprobsCall(prompt_ids, completion_ids, temperature, lora_path, *media, top_logprobs_num)
        return await self._backend.async_submit(call)

    # Scores and embeddings

    def score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        """A reward model's score of each prompt: a float, or a list of them for several labels."""
        return self._backend.submit(PoolingCall("score", prompts, options))

    async def async_score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return await self._backend.async_submit(PoolingCall("score", prompts, options))

    def encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        """An embedding model's vector for each prompt."""
        return self._backend.submit(PoolingCall("encode", prompts, options))

    async def async_encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        return await self._backend.async_submit(PoolingCall("encode", prompts, options))

    # Adapters

    def load_lora_adapter(
        self, lora_name: str, lora_path: Any, *, in_flight: str = "wait", check_base: bool = True
    ) -> None:
        """Make a LoRA adapter resident: from a PEFT folder, a hub name, or a live PEFT model.

        If the name is taken, that adapter is replaced, and `in_flight` says what becomes of running samples.
        Without `check_base`, it goes on the engine's weights whatever it was made for.
        Here and in `update_weights_from_disk`, a client's folder is on the server's machine.
        """
        self._backend.command(
            "load_lora_adapter", lora_name=lora_name, lora_path=lora_path, in_flight=in_flight, check_base=check_base
        )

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
        self._backend.command(
            "load_lora_adapter_from_tensors",
            lora_name=lora_name,
            tensors=tensors,
            config_dict=config_dict,
            in_flight=in_flight,
            check_base=check_base,
        )

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Waits for the running samples, if one of them uses it."""
        self._backend.command("unload_lora_adapter", lora_name=lora_name)

    # Memory

    def release_memory_occupation(self, tags: Sequence[str] | None = None, keep_weights: bool = True) -> int:
        """Free "kv_cache", "weights" and "cuda_graph" (by default all), and return the bytes freed.

        The weights wait in host memory. Without `keep_weights`, a full update must come before generating.
        """
        return self._backend.command("release_memory_occupation", tags=tags, keep_weights=keep_weights)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._backend.command("resume_memory_occupation", tags=tags)

    def awake(self) -> AbstractContextManager[None]:
        """Resumes everything on entry, and releases the KV cache when the outermost block ends."""
        return self._backend.awake()

    # Weights

    @property
    def weight_version(self) -> int:
        return self._backend.command("weight_version")

    def update_weight_version(self, new_version: int | str, abort_all_requests: bool = True) -> int:
        """Call the present weights by another version, and return its number."""
        return self._backend.command(
            "update_weight_version", new_version=new_version, abort_all_requests=abort_all_requests
        )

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
        return self._backend.command(
            "update_weights_from_tensor",
            named_tensors=named_tensors,
            load_format=load_format,
            flush_cache=flush_cache,
            weight_version=weight_version,
            in_flight=in_flight,
        )

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        """Replace all weights with those of a folder or hub name, and return the new version."""
        return self._backend.command(
            "update_weights_from_disk", model_path=model_path, weight_version=weight_version, in_flight=in_flight
        )

    def weights_checksum(self) -> str:
        """SHA-256 of the names and bytes of the weights, in the engine's dtype."""
        return self._backend.command("weights_checksum")

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        """The leading rows of a tensor, as nested lists."""
        return self._backend.command("get_weights_by_name", name=name, truncate_size=truncate_size)

    # Control

    def pause_generation(self, mode: str = "abort") -> None:
        """Stop computing; new requests wait.

        "abort" ends every request, and "wait" lets them finish first. "retract" requeues the running ones to be
        recomputed, and "in_place" freezes them.
        """
        self._backend.command("pause_generation", mode=mode)

    def continue_generation(self) -> None:
        self._backend.command("continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False, *, within: float = 0) -> None:
        """End a request, whose caller then gets the tokens so far.

        An unknown `rid` does nothing, unless its request arrives `within` so many seconds.
        """
        self._backend.command("abort_request", rid=rid, abort_all=abort_all, within=within)

    def flush_cache(self) -> None:
        """Forget all cached prefixes. Running samples are not disturbed."""
        self._backend.command("flush_cache")

    def stats(self) -> EngineStats:
        """A snapshot that never waits for a step, and works in every state."""
        return self._backend.command("stats")

    def state_dict(self) -> dict[str, int]:
        """What makes calls without a seed go on the same way after a restart. It holds no weights."""
        return self._backend.command("state_dict")

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._backend.command("load_state_dict", state=state)

    def shutdown(self) -> None:
        """Free everything. Calls that are still waiting raise StateError. A client stops only a server of its own."""
        self._backend.shutdown()

    def __enter__(self: Engine) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


class UpdateGroupEngine(BaseEngine):
    """With SGLang's update groups and transactions, which a pool lacks: an actor that restarts cannot repeat them."""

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
        self._backend.command(
            "init_weights_update_group",
            master_address=master_address,
            master_port=master_port,
            rank_offset=rank_offset,
            world_size=world_size,
            group_name=group_name,
            backend=backend,
        )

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
        return self._backend.command(
            "update_weights_from_distributed",
            names=names,
            dtypes=dtypes,
            shapes=shapes,
            group_name=group_name,
            flush_cache=flush_cache,
            load_format=load_format,
            weight_version=weight_version,
            in_flight=in_flight,
        )

    def destroy_weights_update_group(self, group_name: str = "weight_update_group") -> None:
        self._backend.command("destroy_weights_update_group", group_name=group_name)

    def begin_weight_update(self) -> None:
        """Until `end_weight_update`, updates from tensors or a group are parts of one, and no part is served."""
        self._backend.command("begin_weight_update")

    def end_weight_update(self, weight_version: int | str | None = None) -> int:
        return self._backend.command("end_weight_update", weight_version=weight_version)

    def fail_weight_update(self, reason: str, group_name: str | None = None) -> None:
        """Tell the engine of a call that was lost on its way, so that `end_weight_update` refuses to commit the rest.

        With `group_name`, that group is closed too, which frees a sender that is blocked in its broadcast.
        """
        self._backend.command("fail_weight_update", reason=reason, group_name=group_name)


def _continue_call(batch: Any, finish_groups: Any, rid: Any) -> ContinueCall:
    if not isinstance(batch, Rollouts):
        raise ValueError(f"batch must be the Rollouts that rollout() returned, not a {type(batch).__name__}")
    return ContinueCall(batch, finish_groups, None if rid is None else checks.string("rid", rid))


def _generate_call(prompt: Any, sampling_params: Any, input_ids: Any, options: Mapping[str, Any]) -> GenerateCall:
    checks.known("argument", options, ARGUMENTS)
    if (prompt is None) == (input_ids is None):
        raise ValueError("give either prompt or input_ids")
    return GenerateCall(prompt, sampling_params, input_ids, options)
