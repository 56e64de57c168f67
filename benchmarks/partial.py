"""1.7B `reasoning` as it is, and with half as many prompts again of which only the first 32 groups are waited for."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from throughput import random_engine, timed_rollout
from workloads import MODELS, WORKLOADS

from rollout import Rollouts


def count(batch: Rollouts) -> int:
    return sum(map(len, batch.completion_ids))


def report(name: str, call: Callable[[], Rollouts], before: int = 0) -> Rollouts:
    start = time.perf_counter()
    batch = call()
    seconds, complete = time.perf_counter() - start, batch.split()[0]
    longest, mean = max(map(len, complete.completion_ids)), count(complete) / len(complete)
    print(
        f"{name:16} {seconds:6.2f} s, {(count(batch) - before) / seconds:6.0f} tokens/s; "
        f"{len(complete)} samples in complete groups, of {mean:.0f} tokens on average and at most {longest}"
    )
    return batch


def main() -> None:
    plain = WORKLOADS["reasoning"]
    with random_engine(MODELS["qwen3-1.7b"]) as engine:

        def draw(prompts: int, seed: int, **options: int) -> Rollouts:
            ids, lengths = zip(*replace(plain, prompts=prompts).groups(seed), strict=True)
            return engine.rollout(ids, n=plain.samples, max_new_tokens=lengths, ignore_eos=True, **options)

        timed_rollout(engine, plain, seed=99, cap=16)
        report("plain", partial(draw, plain.prompts, 0))
        batch = report("finish_groups", partial(draw, plain.prompts * 3 // 2, 1, finish_groups=plain.prompts))
        engine.flush_cache()  # as a push would
        report("continue_rollout", partial(engine.continue_rollout, batch), before=count(batch))


if __name__ == "__main__":
    main()
