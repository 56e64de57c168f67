"""The pool as its users see it: a handle, which can be passed to other actors."""

from __future__ import annotations

import math
import numbers
import os
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.cloudpickle
import torch
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from integrations.ray import pieces, placement
from integrations.ray.coordinator import Coordinator
from integrations.ray.fleet import Plan
from integrations.ray.member import MAX_CALLS
from integrations.ray.record import Call
from integrations.ray.replies import (
    ClosedError,
    async_request,
    async_stream,
    check_not_forked,
    is_forked,
    request,
    result,
    stream,
)
from integrations.ray.sender import Sender
from rollout import Rollouts
from weight_sync import Manifest

REFUSED = (
    "init_weights_update_group",
    "update_weights_from_distributed",
    "destroy_weights_update_group",
    "begin_weight_update",
    "end_weight_update",
    "fail_weight_update",
)
_SHUTDOWN_SECONDS = 30


class RolloutPool:
    """`size` engines in Ray actors, with the methods of one `RolloutEngine`. Other keywords are the engines' options.

    `model` is a hub name or a folder. The pool reserves its own GPUs, or sits in `bundles` of your `placement_group`.
    """

    keeps_adapter_apart = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        size: int,
        tokenizer: Any = None,
        *,
        placement_group: PlacementGroup | None = None,
        bundles: Sequence[int] | None = None,
        gpus_per_actor: float | None = None,
        cpus_per_actor: float = 1,
        max_restarts: int = 2,
        timeout: float = 600,
        start_timeout: float = 1800,
        **options: Any,
    ) -> None:
        model = _folder("model", model, "; start from its checkpoint, then call WeightSync(model, pool).push()")
        _check("size", size, 1, numbers.Integral)
        _check("max_restarts", max_restarts, 0, numbers.Integral)
        _check("gpus_per_actor", gpus_per_actor or 0, 0)
        _check("cpus_per_actor", cpus_per_actor, 0)
        _check("timeout", timeout, 1)
        _check("start_timeout", start_timeout, 1)
        if options.get("lora_paths"):
            raise ValueError("a pool takes no lora_paths: pass enable_lora=True, and call load_lora_adapter")
        if bundles is not None and placement_group is None:
            raise ValueError("bundles are those of a placement_group: pass that too")
        if not ray.is_initialized():
            raise RuntimeError("call ray.init() before creating a pool")

        gpus = placement.count_gpus(gpus_per_actor, options, placement_group is not None)
        if placement_group is None:
            self._placement = placement.reserve(size, cpus_per_actor, gpus)
        else:
            self._placement = placement.share(placement_group, bundles, size, cpus_per_actor, gpus)
        options = options if gpus else {**options, "device": "cpu"}  # Ray may leave others' GPUs visible

        # It ends with this process in any case, so here no other machine's failure can take it.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        coordinator = ray.remote(Coordinator).options(num_cpus=0, max_concurrency=MAX_CALLS, scheduling_strategy=here)
        self._coordinator: Any = coordinator.remote()
        self._sender = Sender(self._coordinator, timeout)
        try:
            self._ask("start", Plan(model, tokenizer, options, self._placement, max_restarts, timeout, start_timeout))
        except BaseException:
            self.shutdown()
            raise

    if not TYPE_CHECKING:  # to which it would make any name an attribute

        def __getattr__(self, name: str) -> Any:
            why = ": an actor that restarts could not repeat it. Use WeightSync(model, pool).push()"
            raise AttributeError(f"a RolloutPool has no {name}{why if name in REFUSED else ''}")

    def __getstate__(self) -> tuple[bytes, str]:
        """No two pickles are alike: `datasets` caches by a function's pickle, and its cache would outlive a push."""
        check_not_forked()
        state = {name: value for name, value in vars(self).items() if name != "tokenizer"}
        return ray.cloudpickle.dumps(state), uuid.uuid4().hex

    def __setstate__(self, state: tuple[bytes, str]) -> None:
        """In a forked process, even unpickling Ray's handles would hang. There, each call raises instead."""
        if not is_forked():
            vars(self).update(ray.cloudpickle.loads(state[0]))

    @cached_property
    def tokenizer(self) -> Any | None:
        """A copy of the engines'."""
        return self._ask("ask_one", "tokenizer")

    def tokenize(self, prompt: Any, **options: Any) -> list[int]:
        return self._ask("ask_one", "tokenize", prompt, options)

    # Requests

    def rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        return Rollouts.concat(request(self._serve(pieces.rollout(prompts, n, sampling))))

    async def async_rollout(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Rollouts:
        return Rollouts.concat(await async_request(self._serve(pieces.rollout(prompts, n, sampling))))

    def iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> Iterator[Rollouts]:
        return stream(self._send("stream", pieces.rollout(prompts, n, sampling)))

    async def async_iter_rollouts(self, prompts: Sequence[Any], n: int = 1, **sampling: Any) -> AsyncIterator[Rollouts]:
        return await async_stream(self._send("stream", pieces.rollout(prompts, n, sampling)))

    def continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        rest = request(self._serve(pieces.continuation(batch, finish_groups, rid)))
        return batch.continued(Rollouts.concat(rest))

    async def async_continue_rollout(
        self, batch: Rollouts, *, finish_groups: int | None = None, rid: str | None = None
    ) -> Rollouts:
        rest = await async_request(self._serve(pieces.continuation(batch, finish_groups, rid)))
        return batch.continued(Rollouts.concat(rest))

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        call = pieces.Generate(prompt, sampling_params, input_ids, stream, options)
        return call.join(request(self._serve(call.pieces)))

    async def async_generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        call = pieces.Generate(prompt, sampling_params, input_ids, stream, options)
        return call.join(await async_request(self._serve(call.pieces)))

    def logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        **options: Any,
    ) -> list[list[float]]:
        call = pieces.logprobs(prompt_ids, completion_ids, {**options, "temperature": temperature})
        return pieces.flatten(request(self._serve(call)))

    async def async_logprobs(
        self,
        prompt_ids: Sequence[Sequence[int]],
        completion_ids: Sequence[Sequence[int]],
        temperature: float = 1.0,
        **options: Any,
    ) -> list[list[float]]:
        call = pieces.logprobs(prompt_ids, completion_ids, {**options, "temperature": temperature})
        return pieces.flatten(await async_request(self._serve(call)))

    def score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return pieces.flatten(request(self._serve(pieces.pooled("score", prompts, options))))

    async def async_score(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        return pieces.flatten(await async_request(self._serve(pieces.pooled("score", prompts, options))))

    def encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        return pieces.flatten(request(self._serve(pieces.pooled("encode", prompts, options))))

    async def async_encode(self, prompts: Sequence[Any], **options: Any) -> list[list[float]]:
        return pieces.flatten(await async_request(self._serve(pieces.pooled("encode", prompts, options))))

    # Adapters

    def load_lora_adapter(
        self, lora_name: str, lora_path: Any, *, in_flight: str = "wait", check_base: bool = True
    ) -> None:
        path = _folder("lora_path", lora_path, "; for a live model, call WeightSync(model, pool, adapter=name).push()")
        self._ask("load_adapter", "load_lora_adapter", lora_name, [path], in_flight, check_base)

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: Mapping[str, torch.Tensor],
        config_dict: Mapping[str, Any],
        *,
        in_flight: str = "wait",
        check_base: bool = True,
    ) -> None:
        sources = [_on_host(tensors), config_dict]
        self._ask("load_adapter", "load_lora_adapter_from_tensors", lora_name, sources, in_flight, check_base)

    def unload_lora_adapter(self, lora_name: str) -> None:
        self._ask("unload_adapter", lora_name)

    # Memory

    def release_memory_occupation(self, tags: Sequence[str] | None = None, keep_weights: bool = True) -> int:
        """Returns the bytes that all actors have freed."""
        return self._ask("release", tags, keep_weights)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._control("resume_memory_occupation", tags)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """The blocks of all handles nest."""
        token = uuid.uuid4().hex
        try:
            try:
                self._ask("wake", token)
                yield
            finally:
                self._rest(token)
        except KeyboardInterrupt:  # it may have come during the first attempt
            self._rest(token)
            raise

    def _rest(self, token: str) -> None:
        with suppress(ClosedError):
            self._ask("rest", token)

    # Weights

    @property
    def weight_version(self) -> int:
        return self._ask("version")

    def update_weight_version(self, new_version: int | str, abort_all_requests: bool = True) -> int:
        in_flight = "abort" if abort_all_requests else "in_place"
        return self._control("update_weight_version", new_version, abort_all_requests, in_flight=in_flight)[0]

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        load_format: None = None,
        flush_cache: bool = True,
        *,
        weight_version: int | str | None = None,
        in_flight: str = "wait",
    ) -> int:
        """Through Ray's object store. A push is the faster way for a whole model."""
        if load_format is not None:
            raise ValueError(f"load_format={load_format!r} is not supported; pass named tensors")
        options = {"weight_version": weight_version, "in_flight": in_flight}
        return self._ask("update", "update_weights_from_tensor", _on_host(named_tensors), options)

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, weight_version: int | str | None = None, in_flight: str = "wait"
    ) -> int:
        options = {"weight_version": weight_version, "in_flight": in_flight}
        return self._ask("update", "update_weights_from_disk", _folder("model_path", model_path), options)

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Any]:
        """The receiving end of `WeightSync`."""
        check_not_forked()
        return self._sender.open(manifest, in_flight)

    def weights_checksum(self) -> str:
        """That of every actor that serves; raises if they differ."""
        first, *others = checksums = self._control("weights_checksum")
        if set(others) - {first}:
            raise RuntimeError(f"the actors hold different weights, with the checksums {checksums}")
        return first

    def get_weights_by_name(self, name: str, truncate_size: int = 100) -> list[Any]:
        return self._control("get_weights_by_name", name, truncate_size)[0]

    # Control

    def pause_generation(self, mode: str = "abort") -> None:
        self._control("pause_generation", mode, in_flight="abort" if mode == "abort" else "in_place")

    def continue_generation(self) -> None:
        self._control("continue_generation")

    def abort_request(self, rid: str | None = None, abort_all: bool = False, *, within: float = 0) -> None:
        _check("within", within, 0)
        if isinstance(rid, str) and abort_all is False:
            self._ask("abort", rid, within)
        else:
            self._control("abort_request", rid, abort_all, in_flight="abort")

    def flush_cache(self) -> None:
        self._control("flush_cache")

    def stats(self) -> dict[str, Any]:
        """The engine's, with counts summed. "actors" has each one's own, or None during its restart."""
        return self._ask("stats")

    def state_dict(self) -> dict[str, int]:
        return self._ask("seeds")

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"random_seed", "calls"}:
            raise ValueError(f"state must be what state_dict() gave, not {state!r:.80}")
        _check("the state's random_seed", state["random_seed"], -math.inf, numbers.Integral)
        _check("the state's calls", state["calls"], 0, numbers.Integral)
        self._ask("seeds", {key: int(value) for key, value in state.items()})

    def shutdown(self) -> None:
        """End the actors, for all handles, and free the placement group if it is the pool's own."""
        if is_forked():  # the actors are the parent's
            return
        self._sender.close()
        if ray.is_initialized():
            with suppress(RayError):  # Ray ends the coordinator's actors with it
                ray.get(self._coordinator.shutdown.remote(), timeout=_SHUTDOWN_SECONDS)
            ray.kill(self._coordinator)
            self._placement.free()

    def __enter__(self) -> RolloutPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _send(self, method: str, *arguments: Any) -> Any:
        check_not_forked()
        return getattr(self._coordinator, method).remote(*arguments)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return result(self._send(method, *arguments))

    def _serve(self, call: list[pieces.Piece]) -> Any:
        return self._send("serve", call)

    def _control(self, method: str, *arguments: Any, in_flight: str = "in_place") -> list[Any]:
        return self._ask("control", Call(method, arguments), in_flight)


def _check(name: str, value: Any, low: float, kind: type[Any] = numbers.Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value < math.inf:
        what = "an integer" if kind is numbers.Integral else "a number"
        raise ValueError(f"{name} must be {what} of at least {low}, not {value!r:.80}")


def _folder(name: str, path: Any, advice: str = "") -> str:
    """The actors have working directories of their own."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name} must be a hub name or a folder, not a {type(path).__name__}{advice}")
    return str(Path(path).resolve() if path and Path(path).is_dir() else path)


def _on_host(named: Any) -> list[tuple[str, Any]]:
    """Copies, because a view is pickled with all of its storage."""
    try:
        pairs = named.items() if isinstance(named, Mapping) else named
        return [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in pairs]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("the tensors must be a dict of tensors, or an iterable of (name, tensor) pairs") from error
