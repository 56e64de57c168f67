"""How far each number format's logprobs are from fp32's, on fp32's own samples: python benchmarks/quantization.py"""

from __future__ import annotations

import argparse
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rollout import RolloutEngine
from rollout.kernels.fp8 import reference as fp8
from rollout.kernels.quantized import reference as quantized

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "A train covers 120 km in 90 minutes. How fast is it?",
    "Tell a story about a lighthouse.",
)
W8A8 = "fp8 weights and inputs"
FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {"dtype": "bfloat16"},
    "fp8 weights": {"quantization": "fp8"},
    W8A8: {"quantization": "fp8"},
    "fp8 cache": {"kv_cache_dtype": "fp8_e4m3"},
    "fp8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
    "nf4": {},
    "fp4": {},
}


def rounding_inputs(wanted: bool) -> AbstractContextManager[object]:
    """The CPU has no FP8 arithmetic, so its GEMM is given inputs that have been rounded in the same way."""
    plain = quantized.gemm

    def gemm(format: Any, x: torch.Tensor, *operands: Any) -> None:
        plain(format, fp8.dequantize(fp8.quantize(x)), *operands)

    return mock.patch.object(quantized, "gemm", gemm) if wanted else nullcontext()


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
    for kind, options in FORMATS.items():
        model = in_4_bits(name, kind) if kind.endswith("4") else name
        with RolloutEngine(model, **{"dtype": "float32", **options}) as engine, rounding_inputs(kind == W8A8):
            gaps = (torch.tensor([*chain(*engine.logprobs(batch.prompt_ids, batch.completion_ids))]) - exact).abs()
        print(f"{kind}: mean gap {gaps.mean():.3f}, largest {gaps.max():.2f}")
