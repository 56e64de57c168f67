"""A trainer in a process of its own: python gpu_trainer.py ROLE URL"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from support import assert_matches, random_prompts, tiny_model
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch_sender import TorchSender

from rollout import RolloutClient, RolloutEngine
from weight_sync import WeightSync
from weight_sync.transport.broadcast import BroadcastGroup

DEVICE, BACKEND = torch.device("cuda", 0), "nccl"


def push(client):
    with WeightSync(tiny_model(seed=1).to(DEVICE), client, "ipc") as sync:
        sync.push()


def pickle(client):
    TorchSender(client.url, DEVICE).send_handles(tiny_model(seed=1).state_dict())


def die(client):
    """After one bucket, while the server waits for the next."""
    plain = BroadcastGroup.broadcast

    def kill(group, tensors):
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    def once(group, tensors):
        BroadcastGroup.broadcast = kill
        plain(group, tensors)

    BroadcastGroup.broadcast = once
    WeightSync(tiny_model(seed=1).to(DEVICE), client, "nccl", timeout=20).push()


def second_fsdp(model, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    return model


def first_fsdp(model):
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=DEVICE)


def fsdp(client):
    torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND, os.environ["MEETING"], rank=int(os.environ["RANK"]), world_size=2)
    shardings = [second_fsdp, first_fsdp, lambda model: second_fsdp(model, offload_policy=CPUOffloadPolicy())]
    for seed, shard in enumerate(shardings, 1):
        with WeightSync(shard(tiny_model(seed=seed)), client, timeout=60) as sync:
            assert sync.push() == seed
        assert_matches(tiny_model(seed=seed), client.rollout(random_prompts(40), max_new_tokens=6))
    dist.destroy_process_group()


def one_engine(_):
    """The two ranks are the engine's too."""
    torch.cuda.set_device(DEVICE)
    dist.init_process_group(BACKEND, os.environ["MEETING"], rank=int(os.environ["RANK"]), world_size=2)
    prompts, small = (
        random_prompts(5, 70, seed=dist.get_rank()),
        {"max_running_requests": 8, "chunked_prefill_size": 64},
    )
    model = second_fsdp(tiny_model(seed=0))
    with RolloutEngine(model, process_group=dist.group.WORLD, dist_timeout=60, **small) as engine:
        for seed in range(2):
            WeightSync(second_fsdp(tiny_model(seed=seed)), engine).push()
            with engine.awake():
                batch = engine.rollout(prompts, n=2, max_new_tokens=6 + 10 * dist.get_rank())
            assert batch.prompt_ids[::2] == prompts
            assert_matches(tiny_model(seed=seed), batch)
            engine.release_memory_occupation()
    dist.all_reduce(total := torch.ones(1, device=DEVICE))
    assert total.item() == 2
    dist.destroy_process_group()


if __name__ == "__main__":
    with RolloutClient(sys.argv[2]) as own:
        globals()[sys.argv[1]](own)
