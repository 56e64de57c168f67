"""verl's managers on Ray, as its trainer sets them up: two FSDP ranks that form one engine."""

import asyncio

import pytest
import ray
import torch
from entry_point import local_ray
from local_trainer import configure
from support import random_prompts, reference_logprobs
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

PROMPTS = random_prompts(5, 40, 40)


@pytest.fixture
def cluster(monkeypatch):
    with local_ray("cpu") as (_, environment, options):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        ray.init(**options)
        yield
        ray.shutdown()


@pytest.mark.timeout(900)  # four processes each import verl
def test_a_replica_sleeps_takes_weights_aborts_and_reports_a_dead_worker(cluster, saved):
    config = configure(f"model.path={saved[0].folder}", "rollout.tensor_model_parallel_size=2")
    actor = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config.actor_rollout_ref, "actor_rollout")
    colocated = create_colocated_worker_cls({"actor": actor})
    workers = RayWorkerGroup(RayResourcePool([2], max_colocate_count=3), colocated, device_name="cpu")
    group = workers.spawn({"actor"})["actor"]
    group.init_model()
    servers = LLMServerManager.create(config=config, worker_group=group)
    sync_config = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    sync, client = CheckpointEngineManager(sync_config, group, servers.get_replicas()), servers.get_client()

    def become(worker, weights):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        module = worker.worker_dict["actor"].actor.engine.module
        set_model_state_dict(module, weights, options=StateDictOptions(full_state_dict=True))

    def generate(prompt, **params):
        return client.generate("id", prompt_ids=prompt, sampling_params={"logprobs": True, **params})

    async def run():
        for step, (model, _) in enumerate(saved):
            await sync.sleep_replicas()
            with pytest.raises(RuntimeError, match="discarded"):
                await generate(PROMPTS[0])
            await asyncio.gather(*(worker.__ray_call__.remote(become, model.state_dict()) for worker in group.workers))
            await sync.update_weights(step)
            for prompt, output in zip(PROMPTS, await asyncio.gather(*map(generate, PROMPTS)), strict=True):
                expected = reference_logprobs(model, prompt, output.token_ids)
                assert (expected - torch.tensor(output.log_probs)).abs().max() < 1e-4
                assert output.extra_fields["global_steps"] == step

        # Ray starts an async actor's calls in any order, so now and then the abort comes first and finds nothing.
        long = {"max_tokens": 450, "ignore_eos": True}
        for _ in range(5):
            running = servers.server_handles[0].generate.remote(request_id="id", prompt_ids=[1], sampling_params=long)
            await sync.abort_replicas()
            await sync.resume_generation_replicas()
            if (await running).stop_reason == "aborted":
                break
        else:
            pytest.fail("no abort has ended the request")

        await sync.abort_replicas()
        late = asyncio.create_task(generate(PROMPTS[0], max_tokens=1))
        await asyncio.sleep(2)
        assert not late.done()
        await sync.resume_generation_replicas()
        assert (await late).stop_reason == "completed"

        ray.kill(group.workers[0])
        with pytest.raises(ray.exceptions.RayError):
            await generate(PROMPTS[0], **long)

    asyncio.run(asyncio.wait_for(run(), 300))  # unlike pytest's timeout, it shows which await is stuck
