"""A workload as one HTTP request for each sample, beside the call in process: python benchmarks/server.py"""

from __future__ import annotations

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
from throughput import random_engine, timed_rollout
from workloads import MODELS, WORKLOADS, Workload

from rollout import RolloutClient


def random_server(config: dict[str, Any]) -> RolloutClient:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return RolloutClient.launch(folder, load_format="dummy")


async def timed_requests(
    client: RolloutClient, workload: Workload, seed: int, cap: int = 1 << 30, stream: bool = False
) -> float:
    """As slime and AReaL send them: token ids in, and a logprob for each token out."""

    async def request(session: aiohttp.ClientSession, prompt: list[int], length: int) -> None:
        sampling = {"max_new_tokens": length, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        async with session.post("/generate", json={**body, "stream": stream, "incremental": stream}) as response:
            data = await response.read()
        parts = [event.removeprefix(b"data: ") for event in data.split(b"\n\n")[:-2]] if stream else [data]
        assert sum(len(json.loads(part)["meta_info"]["output_token_logprobs"]) for part in parts) == length

    samples = [(prompt, min(length, cap)) for prompt, lengths in workload.groups(seed) for length in lengths]
    headers = {"Authorization": f"Bearer {client.api_key}"}
    async with aiohttp.ClientSession(client.url, connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        start = time.perf_counter()
        await asyncio.gather(*(request(session, *sample) for sample in samples))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-1.7b")
    parser.add_argument("--workload", choices=WORKLOADS, default="reasoning")
    args = parser.parse_args()
    config, workload = MODELS[args.model], WORKLOADS[args.workload]

    with random_engine(config) as engine:
        timed_rollout(engine, workload, seed=99, cap=16)
        own = timed_rollout(engine, workload, seed=0)
    print(f"in process: {own:.2f} s")
    with random_server(config) as client:
        asyncio.run(timed_requests(client, workload, seed=99, cap=16))
        for seed, stream in enumerate((False, True)):
            seconds = asyncio.run(timed_requests(client, workload, seed, stream=stream))
            kind = "streams of deltas" if stream else "requests"
            print(f"{workload.prompts * workload.samples} {kind}: {seconds:.2f} s, {seconds / own:.3f} times as long")


if __name__ == "__main__":
    main()
