"""verl's worker, load balancer and client around our server, in one process. Only Ray's part is played by others."""

import asyncio
import inspect
from types import SimpleNamespace

import torch
from entry_point import IN_FP32_ON_CPU
from hydra import compose, initialize_config_module
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from integrations.verl.server import Server

SETTINGS = """
    rollout.name=rollout rollout.tensor_model_parallel_size=1 rollout.log_prob_micro_batch_size_per_gpu=1
    rollout.prompt_length=64 rollout.response_length=8 rollout.max_num_batched_tokens=256 rollout.max_num_seqs=16
    model.use_remove_padding=False +model.override_config.attn_implementation=sdpa
    actor.strategy=fsdp2 actor.ppo_micro_batch_size_per_gpu=1
"""


def configure(*overrides):
    """From verl's own files. The overrides are those under actor_rollout_ref."""
    full = [
        each.replace(key := each.lstrip("+"), f"actor_rollout_ref.{key}") for each in [*SETTINGS.split(), *overrides]
    ]
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [*IN_FP32_ON_CPU, *full])


class Handle:
    """Like an actor's, for an object on this event loop."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def call(*arguments, **keywords):
            if name == "__ray_call__":
                return await asyncio.to_thread(arguments[0], self._target, *arguments[1:])
            result = getattr(self._target, name)(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        return SimpleNamespace(remote=lambda *arguments, **keywords: asyncio.create_task(call(*arguments, **keywords)))


class LocalTrainer:
    def __init__(self, folder, *overrides):
        self.config = configure(f"model.path={folder}", *overrides)
        self.worker = ActorRolloutRefWorker(self.config.actor_rollout_ref, "actor_rollout")
        self.worker.init_model()
        self.engine, self.model = self.worker.rollout.engine, self.worker.actor.engine.module
        self.server = Server([Handle(self.worker)])
        self.balancer = Handle(GlobalRequestLoadBalancer({"replica": Handle(self.server)}))
        self.client = LLMServerClient(self.config, self.balancer)
        self.steps = 0

    async def step(self):
        """As verl's trainer goes about it, with noise for a gradient."""
        await self.server.sleep()
        generator = torch.Generator().manual_seed(self.steps)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                local = getattr(parameter, "_local_tensor", parameter).data
                local += 0.05 * torch.randn(local.shape, generator=generator)
        self.steps += 1
        await self.worker.update_weights(self.steps)

    async def generate(self, prompt_ids, **params):
        return await self.client.generate("id", prompt_ids=prompt_ids, sampling_params={"logprobs": True, **params})
