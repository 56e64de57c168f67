"""Time a small rollout on the CPU against transformers' `generate`: python benchmarks/cpu.py"""

from __future__ import annotations

import time

import torch
from throughput import timed_rollout
from transformers import AutoModelForCausalLM
from workloads import Workload

from rollout import RolloutEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SmallVocabulary(Workload):
    def groups(self, seed: int = 0) -> list[tuple[list[int], list[int]]]:
        return [([token % 49152 for token in prompt], lengths) for prompt, lengths in super().groups(seed)]


WORKLOAD = SmallVocabulary(prompts=4, samples=8, prompt_len=128, median_out=32, sigma=0.5, max_out=96)


def timed_generate(model: AutoModelForCausalLM, seed: int, cap: int = 1 << 30) -> float:
    """The same samples from transformers, which is not even asked for their logprobs."""
    prompts, lengths = zip(*WORKLOAD.groups(seed), strict=True)
    ids = torch.tensor(prompts).repeat_interleave(WORKLOAD.samples, dim=0)
    ends = WORKLOAD.prompt_len + torch.tensor(lengths).flatten().clamp(max=cap)
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        top_k=0,
        eos_token_id=None,
        max_length=int(ends.max()),
        stopping_criteria=[lambda ids, scores, **_: ids.shape[1] >= ends],
    )
    assert output.shape[1] == ends.max()
    return time.perf_counter() - start


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with RolloutEngine(model, device="cpu") as engine:
        timed_rollout(engine, WORKLOAD, seed=99, cap=2), timed_generate(model, seed=99, cap=2)
        ours, theirs = timed_rollout(engine, WORKLOAD, seed=0), timed_generate(model, seed=0)
    lengths = [length for _, group in WORKLOAD.groups() for length in group]
    print(f"{len(lengths)} samples of {min(lengths)} to {max(lengths)} tokens, fp32, {torch.get_num_threads()} threads")
    print(f"rollout      {ours:6.2f} s {sum(lengths) / ours:6.0f} tokens/s")
    print(f"transformers {theirs:6.2f} s {sum(lengths) / theirs:6.0f} tokens/s: {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
