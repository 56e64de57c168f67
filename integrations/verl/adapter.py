"""The engine inside verl's training worker, which hands it the weights without leaving the process."""

import asyncio
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, ClassVar, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import TokenOutput

from integrations.verl.options import check, engine_options, keeps_adapter
from integrations.verl.sampling import Sampling, token_output
from rollout import RolloutEngine

NamedTensors = Iterable[tuple[str, torch.Tensor]]
Outcome: TypeAlias = TokenOutput | BaseException
_LORA_NAME = "policy"


class ServerAdapter(BaseRollout):
    """The workers of a replica form one tensor parallel engine, so all of them sleep, wake and update together."""

    current: ClassVar["ServerAdapter"]  # this process's

    def __init__(self, config: RolloutConfig, model_config: HFModelConfig, device_mesh: DeviceMesh) -> None:
        super().__init__(config, model_config, device_mesh)
        check(self.config)
        options = engine_options(self.config, self.model_config)
        self.engine = RolloutEngine(
            self.model_config.local_path,
            process_group=device_mesh.get_group("infer_tp"),
            device=device_mesh.device_type,
            **options,
        )
        if options["load_format"] == "dummy":  # so that nothing is sampled until verl has replaced every tensor
            self.engine.release_memory_occupation(keep_weights=False)
            self.engine.resume_memory_occupation()
        self._sampling = Sampling(self.config, self.model_config, self.engine.stats()["context_length"])
        self._lora_path = _LORA_NAME if keeps_adapter(self.model_config) else None
        self._global_steps: int | None = None
        self._running: dict[int, Future[TokenOutput]] = {}
        self._loop = asyncio.new_event_loop()  # Ray runs `exchange` outside any
        threading.Thread(target=self._loop.run_forever, name="rollout-verl", daemon=True).start()
        ServerAdapter.current = self

    async def resume(self, tags: list[str]) -> None:
        self.engine.resume_memory_occupation([*tags, "cuda_graph"] if "kv_cache" in tags else tags)

    async def release(self) -> None:
        self.sleep()

    def sleep(self) -> None:
        """verl wakes the engine with an update, so only an adapter's base is worth keeping."""
        if self.config.free_cache_engine:
            self.engine.release_memory_occupation(keep_weights=self._lora_path is not None)

    async def update_weights(
        self,
        weights: NamedTensors,
        wire_format: str = "named_tensors",
        *,
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = False,
        global_steps: int | None = None,
    ) -> None:
        if wire_format != "named_tensors":
            raise ValueError(f"rollout.name=rollout does not support wire_format={wire_format}")
        if self._lora_path is not None and peft_config is None and base_sync_done:
            raise ValueError(
                "the model's options ask for LoRA, but verl's trainer has no adapter: "
                "FSDP needs model.lora_rank, and Megatron model.lora.rank"
            )
        if peft_config is not None and base_sync_done:
            # Its base has come from the trainer, or from the checkpoint that the trainer read.
            self.engine.load_lora_adapter_from_tensors(_LORA_NAME, dict(weights), peft_config, check_base=False)
        else:
            self.engine.begin_weight_update()  # without its end, the engine serves none of the buckets
            for bucket in _buckets(weights, self.config.checkpoint_engine.update_weights_bucket_megabytes << 20):
                self.engine.update_weights_from_tensor(bucket)
                bucket.clear()  # before the next one is gathered
            self.engine.end_weight_update(global_steps)
        if global_steps is not None:  # without one, verl only puts back what sleep has discarded
            self._global_steps = global_steps

    def exchange(self, requests: Mapping[int, Mapping[str, Any]], abort: bool) -> dict[int, Outcome]:
        """Start these requests, and return the outcomes of those that have ended."""
        for key, request in requests.items():
            self._running[key] = asyncio.run_coroutine_threadsafe(self._generate(request), self._loop)
        if abort:
            self.engine.abort_request(abort_all=True)
        ended = {key: self._running.pop(key) for key, future in list(self._running.items()) if future.done()}
        return {key: future.exception() or future.result() for key, future in ended.items()}

    async def _generate(self, request: Mapping[str, Any]) -> TokenOutput:
        reply = await self.engine.async_generate(**self._sampling.arguments(**request), lora_path=self._lora_path)
        assert isinstance(reply, dict)
        return token_output(reply, self._global_steps)


def _buckets(weights: NamedTensors, limit: int) -> Iterator[list[tuple[str, torch.Tensor]]]:
    bucket, size = [], 0
    for name, tensor in weights:
        if ".original_module." in name or ".modules_to_save." in name:
            raise ValueError(
                f"rollout.name=rollout does not support an adapter with modules_to_save, and verl has sent {name}: "
                "merge those modules into the base, and train an adapter without them"
            )
        bucket.append((name.replace(".base_layer.", "."), tensor))  # verl names an adapter's base as vLLM does
        size += tensor.nbytes
        if size >= limit:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
