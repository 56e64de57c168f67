"""Whether the speed holds away from the main workloads: python benchmarks/variations.py"""

from __future__ import annotations

import gc
import time
from dataclasses import replace

import torch
from throughput import random_engine, timed_rollout
from torch.profiler import ProfilerActivity, profile
from workloads import MODELS, WORKLOADS, floor_seconds

from rollout import RolloutEngine

WIDE = WORKLOADS["wide"]
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}


def busy_share(engine: RolloutEngine, plain: float) -> None:
    with profile(activities=[ProfilerActivity.CUDA]):  # the profiler's own start is slow
        timed_rollout(engine, WIDE, seed=98)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        seconds = timed_rollout(engine, WIDE, seed=1)
    events = (event for event in trace.profiler.kineto_results.events() if event.device_type().name == "CUDA")
    busy = reached = 0
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in events):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    busy /= 1e9
    print(
        f"  GPU busy for {busy:.3f} s: {busy / seconds:.1%} of the profiled call, {busy / plain:.1%} of the plain one"
    )


def ten_times(engine: RolloutEngine, once: float) -> None:
    before = engine.stats()["bytes"]["kv_cache"]
    seconds = timed_rollout(engine, replace(WIDE, prompts=10 * WIDE.prompts), seed=2)
    memory = f"{before / 2**30:.1f} to {engine.stats()['bytes']['kv_cache'] / 2**30:.1f} GiB"
    print(
        f"  ten times the samples: {seconds:.2f} s, {seconds / once:.1f} times as long; the KV pool went from {memory}"
    )


def ending_by_eos(engine: RolloutEngine, config: dict) -> None:
    """Samples whose ends the host cannot foresee, and then the same lengths known in advance."""
    hidden = config["hidden_size"]
    generator = torch.Generator("cuda").manual_seed(0)
    embedding = 0.02 * torch.randn(config["vocab_size"], hidden, device="cuda", generator=generator)
    embedding[config["eos_token_id"]] *= 5 / (0.02 * hidden**0.5)  # its logit wins about once in 150 draws
    engine.update_weights_from_tensor({"model.embed_tokens.weight": embedding})
    prompts = [prompt for prompt, _ in WIDE.groups(seed=3)]
    start = time.perf_counter()
    batch = engine.rollout(prompts, n=WIDE.samples, max_new_tokens=WIDE.max_out, seed=0)
    by_eos = time.perf_counter() - start
    lengths = torch.tensor([len(ids) for ids in batch.completion_ids]).view(-1, WIDE.samples)
    engine.flush_cache()
    start = time.perf_counter()
    engine.rollout(prompts, n=WIDE.samples, max_new_tokens=lengths, ignore_eos=True)
    known = time.perf_counter() - start
    ended = f"{batch.finish_reasons.count('stop')} of {len(batch)} samples end by EOS, {lengths.sum()} tokens"
    print(f"  {ended}: {by_eos:.2f} s, and {known:.2f} s with the lengths known")


def main() -> None:
    for model in ("qwen2.5-0.5b", "qwen3-1.7b"):
        gc.collect()  # the profiler leaves millions of objects, which must not be freed inside a timed call
        with random_engine(MODELS[model]) as engine:
            timed_rollout(engine, WIDE, seed=99, cap=16)
            plain = timed_rollout(engine, WIDE, seed=0)
            print(f"{model} wide: {plain:.2f} s")
            if model == "qwen2.5-0.5b":
                busy_share(engine, plain)
                ten_times(engine, plain)
            else:
                for seed, options in enumerate([{"top_p": 0.95}, {"top_k": 50}, {"top_k": 20, "top_p": 0.95}], 10):
                    seconds = timed_rollout(engine, WIDE, seed, **options)
                    print(f"  {options}: {seconds:.2f} s, {seconds / plain - 1:+.1%}")
            ending_by_eos(engine, MODELS[model])
    with random_engine(LLAMA) as engine:
        for name, workload in WORKLOADS.items():
            timed_rollout(engine, workload, seed=99, cap=16)
            seconds, floor = timed_rollout(engine, workload, seed=0), floor_seconds(LLAMA, workload)
            print(f"llama-3.2-1b {name}: {seconds:.2f} s, {seconds / floor:.2f} times the floor")


if __name__ == "__main__":
    main()
