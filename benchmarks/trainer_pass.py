"""Forward and backward over one group, padded and packed: python benchmarks/trainer_pass.py"""

from __future__ import annotations

import argparse
import random
import time

import torch
from transformers import AutoModelForCausalLM

from rollout import token_logprobs

SAMPLES = 8
SHAPES = {"short prompt": (32, 64), "long prompt": (256, 32)}  # prompt tokens, and the mean of the completions'


def padded(model: torch.nn.Module, prompts: list[list[int]], completions: list[list[int]]) -> torch.Tensor:
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    targets = ids[:, len(prompts[0]) :]
    logits = model(ids.clamp(min=0), logits_to_keep=targets.shape[1] + 1, use_cache=False).logits[:, :-1]
    return -torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=-1, reduction="none"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().model, dtype=dtype).to(device)
    chance = random.Random(0)
    for shape, (length, mean) in SHAPES.items():
        prompts = [chance.choices(range(1000), k=length)] * SAMPLES
        completions = [chance.choices(range(1000), k=1 + int(chance.expovariate(1 / mean))) for _ in range(SAMPLES)]
        for run in (padded, token_logprobs):
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                total = run(model, prompts, completions).sum()
                total.backward()
                value = total.item()  # which waits for the device
                seconds.append(time.perf_counter() - start)
            lengths = sorted(map(len, completions))
            print(f"{shape}, completions of {lengths}, {run.__name__}: {min(seconds):.2f} s, sum {value:.3f}")
