"""Time what surrounds a rollout on a GPU: start, release and resume, and a push. python benchmarks/handover.py

For a cold start, point TRITON_CACHE_DIR at an empty folder.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from throughput import random_engine
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import MODELS

from rollout import RolloutEngine
from weight_sync import WeightSync

GIB = 1 << 30


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def used_gib() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / GIB


def time_kv_handover(engine: RolloutEngine, gib: int) -> None:
    # KV memory is mapped as requests need it. Asking the pool directly times the mapping without their compute.
    pool, page_bytes = (
        engine._backend.loop.replicas[0].scheduler.pool,
        engine._backend.loop.replicas[0].runner.cache.page_bytes,
    )

    def resume_and_map() -> None:
        engine.resume_memory_occupation(["kv_cache"])
        with engine._backend.loop.exclusive():
            assert pool.reserve(gib * GIB // page_bytes + 1)

    resume_and_map()
    # The driver wipes freed memory in the background, and a mapping that comes too soon waits for that.
    for when, pause in (("after a 0.5 s training step", 0.5), ("at once, over and over", 0)):
        cycles = []
        for _ in range(5):
            freeing = milliseconds(lambda: engine.release_memory_occupation(["kv_cache"]))
            time.sleep(pause)
            cycles.append((freeing, milliseconds(resume_and_map)))
        freeing, mapping = map(statistics.median, zip(*cycles, strict=True))
        print(f"free {gib} GiB of KV memory and map it again {when}: {freeing:.0f} + {mapping:.0f} ms")
    engine.release_memory_occupation(["kv_cache"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-1.7b")
    parser.add_argument("--kv-gib", type=int, default=48)
    args = parser.parse_args()
    config = MODELS[args.model]

    start = time.perf_counter()
    engine = random_engine(config)
    print(f"start: {time.perf_counter() - start:.1f} s")
    for call in ("first", "second"):
        prompts = [[1000 + len(call) + index] * 100 for index in range(8)]
        print(f"{call} rollout: {milliseconds(lambda p=prompts: engine.rollout(p, n=8, max_new_tokens=32)):.0f} ms")
    time_kv_handover(engine, args.kv_gib)

    for call in ("first", "second"):
        parking = milliseconds(engine.release_memory_occupation)
        held = used_gib()
        print(f"{call} parking of the weights and return: {parking:.0f} + ", end="")
        print(f"{milliseconds(engine.resume_memory_occupation):.0f} ms")
    print(f"in use on the GPU while everything is released, CUDA context included: {held:.2f} GiB")

    with torch.device("cuda"):
        trainer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    sync = WeightSync(trainer, engine)
    print(f"direct push: {statistics.median(milliseconds(sync.push) for _ in range(11)):.1f} ms")


if __name__ == "__main__":
    main()
