"""What adapters cost, and how near a step with experts is to the memory's speed: python benchmarks/models.py"""

from __future__ import annotations

import argparse
import time

import numpy as np
import torch
from throughput import random_engine, timed_rollout
from workloads import BYTES_PER_S, MODELS, WORKLOADS

from rollout import RolloutEngine

PEAK_BYTES_PER_S = 3.35e12  # the H100's data sheet
QWEN3_30B_A3B = MODELS["qwen3-30b-a3b"]


def load_random_adapter(engine: RolloutEngine, config: dict, name: str, rank: int) -> None:
    """On all seven projections of every layer."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {
        f"model.layers.{layer}.{module}.lora_{factor}.weight": 0.02 * torch.randn(shape, device="cuda")
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in shapes.items()
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    engine.load_lora_adapter_from_tensors(name, tensors, {"r": rank, "lora_alpha": rank})


def adapters() -> None:
    config, workload = MODELS["qwen3-1.7b"], WORKLOADS["reasoning"]
    cases = {"the base": None, "one of rank 16": "0", "one of rank 64": "wide"}
    cases["four of rank 16, mixed"] = [str(index % 4) for index in range(workload.prompts)]
    with random_engine(config, enable_lora=True) as engine:
        for name, rank in (*((str(index), 16) for index in range(4)), ("wide", 64)):
            load_random_adapter(engine, config, name, rank)
        seconds = {}
        for seed, (case, lora_path) in enumerate(cases.items()):
            timed_rollout(engine, workload, seed=99, cap=16, lora_path=lora_path)
            seconds[case] = timed_rollout(engine, workload, seed, lora_path=lora_path)
            print(f"1.7B reasoning, {case}: {seconds[case]:.2f} s, {seconds[case] / seconds['the base'] - 1:+.1%}")


def expert_step(engine: RolloutEngine, config: dict, batch: int, length: int = 32, steps: int = 64) -> str:
    """The whole step's time, attention and head included, against the bytes of the experts alone."""
    prompts = np.random.default_rng(0).integers(1000, 100000, (batch, length))

    def run(tokens: int, **options: bool) -> tuple[float, list]:
        engine.flush_cache()
        start = time.perf_counter()
        rows = engine.rollout(prompts, max_new_tokens=tokens, ignore_eos=True, seed=0, **options)
        return time.perf_counter() - start, rows.routed_experts

    # With the same seed, the timed calls draw the same tokens.
    routes = np.stack(run(1 + steps, return_routed_experts=True)[1])[:, length:]  # [batch, steps, layers, K]
    by_layer = routes.transpose(1, 2, 0, 3).reshape(-1, batch * routes.shape[-1])
    touched = np.mean([len(np.unique(chosen)) for chosen in by_layer])
    step = (min(run(1 + steps)[0] for _ in range(2)) - min(run(1)[0] for _ in range(2))) / steps
    rate = (
        touched * config["num_hidden_layers"] * 3 * config["hidden_size"] * config["moe_intermediate_size"] * 2 / step
    )
    return (
        f"batch {batch}: {step * 1e3:.2f} ms a step, {touched:.1f} experts a layer, {rate / 1e12:.2f} TB/s: "
        f"{rate / BYTES_PER_S:.0%} of a copy's speed, {rate / PEAK_BYTES_PER_S:.0%} of the data sheet's"
    )


def experts() -> None:
    with random_engine(QWEN3_30B_A3B, max_running_requests=256) as engine:
        for batch in (1, 16, 64, 256):
            print("30B-A3B,", expert_step(engine, QWEN3_30B_A3B, batch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("adapters", "experts"))
    only = parser.parse_args().only
    for part in (adapters, experts):
        if only in (None, part.__name__):
            part()
