"""A push into FP8, and rollouts over a QLoRA trainer's own base: python benchmarks/formats.py

It reads the GPU's free memory, so it needs the GPU to itself.
"""

from __future__ import annotations

import argparse

import torch
from peft import LoraConfig, get_peft_model
from sync import random_trainer, time_pushes, with_shared_weights
from transformers import BitsAndBytesConfig
from workloads import MODELS, WORKLOADS

from rollout import RolloutEngine
from weight_sync import WeightSync


def pushes(trainer: torch.nn.Module) -> None:
    for quantization in (None, "fp8"):
        with RolloutEngine(
            trainer, quantization=quantization, max_running_requests=1, disable_cuda_graph=True
        ) as engine:
            print(f"a push into {quantization or 'bf16'}: {time_pushes(WeightSync(trainer, engine))}")


def with_qlora(plain: torch.nn.Module) -> torch.nn.Module:
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    base = type(plain).from_pretrained(
        None, config=plain.config, state_dict=plain.state_dict(), dtype=torch.bfloat16, quantization_config=settings
    )
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # as after training
            parameter.data.normal_(0, 0.003)
    return model.eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["single", "reasoning"])
    args = parser.parse_args()
    model = random_trainer(MODELS[args.model])
    pushes(model)
    model = with_qlora(model)
    with_shared_weights(model, args.workloads)
