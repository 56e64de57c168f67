"""One seeded group in many differently mixed batches, with and without deterministic=True."""

from __future__ import annotations

import argparse
import random

from throughput import random_engine
from workloads import MODELS

from rollout import RolloutEngine

SAMPLING = {"n": 4, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True, "seed": 0}
PROMPT, NEW_TOKENS = 700, 140


def tokens(chance: random.Random, count: int) -> list[int]:
    return [chance.randrange(1000, 100000) for _ in range(count)]


def mixed_batch(engine: RolloutEngine, prompt: list[int], chance: random.Random, sizes: list[int]) -> tuple[str, bool]:
    """The group's tokens and logprobs, and whether `logprobs` gives the same bits."""
    others = [
        chance.choice([[], prompt[: chance.randrange(PROMPT)]]) + tokens(chance, chance.randint(1, 400))
        for _ in range(chance.choice(sizes))
    ]
    place = chance.randint(0, len(others))
    prompts, indices = [*others[:place], prompt, *others[place:]], [*range(1, len(others) + 1)]
    indices.insert(place, 0)
    budgets = [chance.randint(1, NEW_TOKENS) if index else NEW_TOKENS for index in indices]
    if chance.random() < 0.5:
        engine.flush_cache()
    batch = engine.rollout(prompts, prompt_indices=indices, max_new_tokens=budgets, **SAMPLING)
    rows = slice(place * SAMPLING["n"], (place + 1) * SAMPLING["n"])
    scored = engine.logprobs(batch.prompt_ids[rows], batch.completion_ids[rows], SAMPLING["temperature"])
    return repr((batch.completion_ids[rows], batch.logprobs[rows])), scored == batch.logprobs[rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-1.7b")
    parser.add_argument("--batches", type=int, default=100)
    args = parser.parse_args()
    # The second engine cuts prompts elsewhere, preempts, and verifies drafts.
    layouts = [
        ({}, [0, 1, 3, 7, 20, 60]),  # with the numbers of other groups in a batch
        ({"chunked_prefill_size": 300, "max_total_tokens": 2048, "speculation": "on"}, [0, 1, 2, 4]),
    ]
    for deterministic, count in ((True, args.batches), (False, args.batches // 10)):
        chance, outcomes, preemptions = random.Random(0), [], 0
        prompt = tokens(chance, PROMPT)
        for layout, sizes in layouts:
            with random_engine(MODELS[args.model], deterministic=deterministic, **layout) as engine:
                outcomes += [mixed_batch(engine, prompt, chance, sizes) for _ in range(count // len(layouts))]
                preemptions += engine.stats()["preemptions"]
        results, scored = zip(*outcomes, strict=True)
        print(
            f"deterministic={deterministic}: {len(set(results))} results in {len(results)} batches, "
            f"logprobs() has the same bits in {sum(scored)}, {preemptions} preemptions"
        )


if __name__ == "__main__":
    main()
