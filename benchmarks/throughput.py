"""Time `RolloutEngine.rollout` on the workloads: python benchmarks/throughput.py [--models ...] [--workloads ...]"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from workloads import DENSE, MODELS, WORKLOADS, Workload, floor_seconds

from rollout import RolloutEngine


def random_engine(config: dict[str, Any], **options: Any) -> RolloutEngine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return RolloutEngine(folder, load_format="dummy", **options)


def timed_rollout(engine: RolloutEngine, workload: Workload, seed: int, cap: int = 1 << 30, **sampling: Any) -> float:
    """Seconds for the whole call. Each seed has its own prompts, so the prefix cache has nothing to offer."""
    prompts, lengths = zip(*workload.groups(seed), strict=True)
    budgets = [[min(length, cap) for length in group] for group in lengths]
    start = time.perf_counter()
    batch = engine.rollout(prompts, n=workload.samples, max_new_tokens=budgets, ignore_eos=True, **sampling)
    seconds = time.perf_counter() - start
    expected = [budget for group in budgets for budget in group]
    assert [len(ids) for ids in batch.completion_ids] == [len(logprobs) for logprobs in batch.logprobs] == expected
    return seconds


@contextmanager
def waits() -> Iterator[list[float]]:
    """The seconds of each wait for the GPU. In the rest of a call, the host is at work."""
    seconds, synchronize = [], torch.cuda.Event.synchronize

    def timed(event: torch.cuda.Event) -> None:
        start = time.perf_counter()
        synchronize(event)
        seconds.append(time.perf_counter() - start)

    with mock.patch.object(torch.cuda.Event, "synchronize", timed):
        yield seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=DENSE)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--options", type=json.loads, default={}, help="the engine's, as JSON")
    parser.add_argument("--repeats", type=int, default=2, help="the best of these runs is reported")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU; benchmarks/cpu.py runs without one")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("model         workload    seconds  tokens/s  floor  ratio  host  accepted  runs")
    for model in args.models:
        with random_engine(MODELS[model], **args.options) as engine:
            for name in args.workloads:
                workload = WORKLOADS[name]
                timed_rollout(engine, workload, seed=99, cap=16)
                before = engine.stats()["accepted_tokens"]
                with waits() as waited:
                    runs = [timed_rollout(engine, workload, seed) for seed in range(args.repeats)]
                tokens = sum(sum(lengths) for _, lengths in workload.groups())
                best, floor = min(runs), floor_seconds(MODELS[model], workload)
                accepted = (engine.stats()["accepted_tokens"] - before) / (tokens * args.repeats)
                print(
                    f"{model:13} {name:10} {best:8.2f} {tokens / best:9.0f} {floor:6.2f} {best / floor:6.2f} "
                    f"{1 - sum(waited) / sum(runs):5.0%} {accepted:8.2%} ",
                    *(f"{seconds:.3f}" for seconds in runs),
                )


if __name__ == "__main__":
    main()
