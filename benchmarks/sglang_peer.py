"""Time SGLang on the same workloads, in an environment that has it: python benchmarks/sglang_peer.py MODEL

SGLang runs at its defaults (overlap scheduler in its own process, CUDA graphs for decode and prefill, FlashAttention 3,
radix cache), with decode graphs up to batch 1024, no detokenising, and final outputs only. Written for SGLang 0.5.17.

With a tokenizer's folder as a second argument, it times those of options.py's rows that SGLang has, and detokenises.
"""

from __future__ import annotations

import asyncio
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import AGENT, MODELS, SCHEMA, STOP_STRINGS, WORKLOADS, Workload

os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(HF_HUB_OFFLINE="1", FLASHINFER_NO_DOWNLOAD="1")
os.environ.update(SGLANG_FORCE_STREAM_INTERVAL="8192")  # longer than any sample, so only final outputs are sent

KV_BYTES = 24 << 30  # more than any workload holds at once, so nothing is preempted


WIDE = WORKLOADS["wide"]
OPTIONS: dict[str, dict[str, Any]] = {
    "stop": {"stop": STOP_STRINGS},
    "top_logprobs_num": {"top_logprobs_num": 20},
    "json_schema": {"json_schema": json.dumps(SCHEMA)},
}


def start(model: str, folder: str, tokenizer: str | None = None, **options: Any) -> Any:
    from sglang import Engine

    config = MODELS[model]
    Path(folder, "config.json").write_text(json.dumps(config))
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    kv_tokens = KV_BYTES // token_bytes
    llm = Engine(
        model_path=folder,
        load_format="dummy",
        tokenizer_path=tokenizer,
        skip_tokenizer_init=tokenizer is None,
        host="127.0.0.1",
        context_length=8192,
        max_running_requests=1024,
        cuda_graph_max_bs_decode=1024,
        max_total_tokens=kv_tokens,
        mem_fraction_static=0.95,
        grammar_backend=None if tokenizer else "none",
        **options,
    )
    # SGLang shrinks the cache without failing when the GPU has too little free memory.
    assert llm.get_server_info()["max_total_num_tokens"] > 0.99 * kv_tokens, "the KV cache does not fit"
    return llm


def sampling_params(length: int) -> dict[str, Any]:
    return {"max_new_tokens": length, "ignore_eos": True, "temperature": 1.0}


def timed_rollout(
    llm: Any, workload: Workload, seed: int, cap: int = 1 << 30, top_logprobs_num: int = 0, **sampling: Any
) -> float:
    groups = workload.groups(seed)
    samples = [(ids, min(length, cap)) for ids, lengths in groups for length in lengths]
    prompts = [ids for ids, _ in samples]
    params = [sampling_params(length) | sampling for _, length in samples]
    began = time.perf_counter()
    if workload.samples > 1:
        # SGLang shares no prompt within a prefill batch, so cache each prompt first, as it does itself for n > 1.
        llm.generate(input_ids=[ids for ids, _ in groups], sampling_params=sampling_params(0))
    outputs = llm.generate(
        input_ids=prompts, sampling_params=params, return_logprob=True, top_logprobs_num=top_logprobs_num
    )
    seconds = time.perf_counter() - began
    assert [len(output["meta_info"]["output_token_logprobs"]) for output in outputs] == [n for _, n in samples]
    return seconds


def timed_episodes(llm: Any, seed: int, cap: int = 1 << 30) -> float:
    async def play(ids: list[int], turns: list[tuple[int, list[int]]]) -> None:
        for length, tool in turns:
            params = sampling_params(min(length, cap))
            output = await llm.async_generate(input_ids=ids, sampling_params=params, return_logprob=True)
            ids = [*ids, *output["output_ids"], *tool]

    episodes, began = AGENT.episodes(seed), time.perf_counter()
    llm.loop.run_until_complete(asyncio.gather(*(llm.loop.create_task(play(*episode)) for episode in episodes)))
    return time.perf_counter() - began


def run(llm: Any, model: str) -> None:
    for workload in WORKLOADS.values():
        timed_rollout(llm, workload, seed=99, cap=16)
    for name, workload in WORKLOADS.items():
        print(f"sglang {model:13} {name:10} {timed_rollout(llm, workload, seed=0):8.2f} s", flush=True)
    timed_episodes(llm, seed=99, cap=16)
    print(f"sglang {model:13} agent      {timed_episodes(llm, seed=0):8.2f} s", flush=True)


def warm_and_timed(llm: Any, seed: int, **sampling: Any) -> float:
    timed_rollout(llm, WIDE, seed + 100, cap=16, **sampling)
    return timed_rollout(llm, WIDE, seed, **sampling)


def timed_scoring(llm: Any, seed: int) -> float:
    """Of random completions, which take as long as any."""
    groups, chance = WIDE.groups(seed), random.Random(seed)
    wholes = [ids + chance.choices(range(1000, 100000), k=length) for ids, lengths in groups for length in lengths]
    began = time.perf_counter()
    llm.generate(input_ids=[ids for ids, _ in groups], sampling_params=sampling_params(0))
    scored = {"return_logprob": True, "logprob_start_len": WIDE.prompt_len - 1}
    llm.generate(input_ids=wholes, sampling_params=sampling_params(0), **scored)
    return time.perf_counter() - began


def run_options(model: str, folder: str, tokenizer: str) -> None:
    llm = start(model, folder, tokenizer)
    print(f"sglang {model:13} plain            {warm_and_timed(llm, 0):8.2f} s", flush=True)
    for seed, (name, sampling) in enumerate(OPTIONS.items(), 1):
        print(f"sglang {model:13} {name:16} {warm_and_timed(llm, seed, **sampling):8.2f} s", flush=True)
    timed_scoring(llm, seed=51)
    print(f"sglang {model:13} logprobs         {timed_scoring(llm, seed=50):8.2f} s", flush=True)
    llm.shutdown()
    llm = start(model, folder, enable_fp32_lm_head=True)
    print(f"sglang {model:13} fp32_head        {warm_and_timed(llm, 0):8.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if len(sys.argv) > 2:
            run_options(sys.argv[1], folder, sys.argv[2])
        else:
            run(start(sys.argv[1], folder), sys.argv[1])
