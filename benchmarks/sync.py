"""What a push costs in time and GPU memory, by handles and with shared weights: python benchmarks/sync.py

It reads the GPU's free memory, so it needs the GPU to itself.
"""

from __future__ import annotations

import argparse
import gc
import statistics
from collections.abc import Sequence

import torch
from handover import GIB, milliseconds, used_gib
from server import random_server
from throughput import timed_rollout
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import MODELS, WORKLOADS

from rollout import RolloutClient, RolloutEngine
from weight_sync import WeightSync

PROMPT = list(range(1000, 1064))


@torch.no_grad()
def gap(trainer: torch.nn.Module, engine: RolloutEngine | RolloutClient) -> float:
    """The mean distance between the engine's logprobs and the trainer's, both in bf16."""
    with engine.awake():
        batch = engine.rollout([PROMPT], max_new_tokens=32, ignore_eos=True)
    [drawn], [logprobs] = batch.completion_ids, batch.logprobs
    logits = trainer(torch.tensor([PROMPT + drawn], device="cuda")).logits[0, len(PROMPT) - 1 : -1]
    return float((logits.float().log_softmax(-1)[range(len(drawn)), drawn].cpu() - torch.tensor(logprobs)).abs().mean())


def time_pushes(sync: WeightSync) -> str:
    times = [milliseconds(sync.push) for _ in range(11)]
    return f"{statistics.median(times):.1f} ms (median of 11, from {min(times):.1f} to {max(times):.1f})"


def by_handles(trainer: torch.nn.Module, client: RolloutClient) -> None:
    stale = gap(trainer, client)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = used_gib()
    with WeightSync(trainer, client, "ipc") as sync:
        print(f"first push by handles: {milliseconds(sync.push):.0f} ms; later ones: {time_pushes(sync)}")
        passing = (torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()) / GIB
        print(f"  extra memory, in both processes: {used_gib() - before + passing:.2f} GiB")
    print(f"  after close(): {used_gib() - before:.2f} GiB")
    print(f"  logprob gap to the trainer: {stale:.3f} before, {gap(trainer, client):.3f} after")


def with_shared_weights(trainer: torch.nn.Module, workloads: Sequence[str] = ()) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    before = used_gib()
    with RolloutEngine(trainer, share_weights=True) as engine:
        distance = gap(trainer, engine)
        torch.cuda.empty_cache()
        print(f"shared weights, with the KV cache released: {used_gib() - before:.2f} GiB more than the trainer alone")
        print(f"  logprob gap to the trainer: {distance:.3f}; a push: {time_pushes(WeightSync(trainer, engine))}")
        with engine.awake():
            for name in workloads:
                timed_rollout(engine, WORKLOADS[name], seed=99, cap=16)
                print(f"  {name}: {timed_rollout(engine, WORKLOADS[name], seed=0):.2f} s")


def random_trainer(config: dict) -> torch.nn.Module:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    config = MODELS[parser.parse_args().model]
    trainer = random_trainer(config)
    with random_server(config) as client:
        by_handles(trainer, client)
    with_shared_weights(trainer)


if __name__ == "__main__":
    main()
