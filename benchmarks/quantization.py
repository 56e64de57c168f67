"""How far each number format's logprobs are from fp32's, on fp32's own samples: python benchmarks/quantization.py"""

from __future__ import annotations

import argparse
from itertools import chain

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout import RolloutEngine

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "A train covers 120 km in 90 minutes. How fast is it?",
    "Tell a story about a lighthouse.",
)


def in_4_bits(name: str, kind: str) -> torch.nn.Module:
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=settings
    )
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with RolloutEngine(name, dtype="float32") as engine:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        batch = engine.rollout(chats, n=4, max_new_tokens=64, seed=0)
    exact = torch.tensor([*chain(*batch.logprobs)])
    print(f"{len(exact)} tokens")
    for kind in ("bfloat16", "fp8", "nf4", "fp4"):
        model = in_4_bits(name, kind) if kind.endswith("4") else name
        dtype, quantization = kind if kind == "bfloat16" else "float32", kind if kind == "fp8" else None
        with RolloutEngine(model, dtype=dtype, quantization=quantization) as engine:
            gaps = (torch.tensor([*chain(*engine.logprobs(batch.prompt_ids, batch.completion_ids))]) - exact).abs()
        print(f"{kind}: mean gap {gaps.mean():.3f}, largest {gaps.max():.2f}")
