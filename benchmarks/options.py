"""Each option on `wide`, as a multiple of the plain call; then scoring, and agents: python benchmarks/options.py"""

from __future__ import annotations

import argparse
import asyncio
import time

from throughput import random_engine, timed_rollout
from workloads import AGENT, MODELS, SCHEMA, STOP_STRINGS, WORKLOADS

from rollout import RolloutEngine

WIDE = WORKLOADS["wide"]
OPTIONS = {
    "stop": {"stop": STOP_STRINGS},
    "return_entropy": {"return_entropy": True},
    "top_logprobs_num": {"top_logprobs_num": 20},
    "return_candidates": {"return_candidates": True, "top_k": 20, "top_p": 0.95},
    "json_schema": {"json_schema": SCHEMA},
}


def warm_and_timed(engine: RolloutEngine, seed: int, **sampling: object) -> float:
    """The better of two runs."""
    timed_rollout(engine, WIDE, seed + 100, cap=16, **sampling)
    return min(timed_rollout(engine, WIDE, seed + offset, **sampling) for offset in (0, 200))


def scoring(engine: RolloutEngine) -> None:
    prompts, lengths = zip(*WIDE.groups(seed=50), strict=True)
    batch = engine.rollout(prompts, n=WIDE.samples, max_new_tokens=lengths, ignore_eos=True)
    for _ in range(2):  # the first compiles
        engine.flush_cache()
        before, start = engine.stats()["prefilled_tokens"], time.perf_counter()
        engine.logprobs(batch.prompt_ids, batch.completion_ids)
    print(f"logprobs: {time.perf_counter() - start:.2f} s, {engine.stats()['prefilled_tokens'] - before} tokens")


async def timed_episodes(engine: RolloutEngine, seed: int, cap: int = 1 << 30) -> float:
    async def play(ids: list[int], turns: list[tuple[int, list[int]]]) -> None:
        for length, tool in turns:
            batch = await engine.async_rollout([ids], max_new_tokens=min(length, cap), ignore_eos=True)
            ids = [*ids, *batch.completion_ids[0], *tool]

    episodes, start = AGENT.episodes(seed), time.perf_counter()
    await asyncio.gather(*(play(*episode) for episode in episodes))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-1.7b")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-1.7B", help="for stop strings and the schema")
    args = parser.parse_args()
    with random_engine(MODELS[args.model], tokenizer_path=args.tokenizer) as engine:
        plain = warm_and_timed(engine, 0)
        print(f"plain: {plain:.2f} s")
        for seed, (name, sampling) in enumerate(OPTIONS.items(), 1):
            print(f"{name}: {warm_and_timed(engine, seed, **sampling) / plain:.2f} times as long")
        scoring(engine)
        asyncio.run(timed_episodes(engine, seed=99, cap=16))
        print(f"agent: {asyncio.run(timed_episodes(engine, seed=0)):.2f} s")
    with random_engine(MODELS[args.model], fp32_head=True) as engine:
        print(f"fp32_head: {warm_and_timed(engine, 0) / plain:.2f} times as long")


if __name__ == "__main__":
    main()
