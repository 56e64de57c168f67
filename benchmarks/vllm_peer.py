"""Time vLLM on the same workloads, in an environment that has it: python benchmarks/vllm_peer.py MODEL

vLLM runs at its defaults (engine in its own process, torch.compile, CUDA graphs, FlashAttention 3, prefix caching),
with its cheapest logprob format, no detokenising, and room for every sample at once.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import MODELS, WORKLOADS, Workload

# Neither is used by these workloads, and each compiles for minutes at the start.
os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

KV_TOKENS = 120_000  # more than any workload holds at once, so nothing is preempted


def start(model: str) -> Any:
    from vllm import LLM

    config, folder = MODELS[model], Path(tempfile.gettempdir(), model)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=8192,
        max_num_seqs=1024,
        kv_cache_memory_bytes=KV_TOKENS * token_bytes,
        gpu_memory_utilization=0.1,  # with the KV size given, this is only a check at the start
    )


def timed_rollout(llm: Any, workload: Workload, seed: int, cap: int = 1 << 30) -> float:
    from vllm import SamplingParams

    samples = [(ids, min(length, cap)) for ids, lengths in workload.groups(seed) for length in lengths]
    prompts = [{"prompt_token_ids": ids} for ids, _ in samples]
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, flat_logprobs=True, detokenize=False)
        for _, length in samples
    ]
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert [len(output.outputs[0].token_ids) for output in outputs] == [length for _, length in samples]
    return seconds


def run(llm: Any, model: str) -> None:
    for name, workload in WORKLOADS.items():
        timed_rollout(llm, workload, seed=99, cap=16)
        print(f"vllm {model:13} {name:10} {timed_rollout(llm, workload, seed=0):8.2f} s", flush=True)


if __name__ == "__main__":
    run(start(sys.argv[1]), sys.argv[1])
