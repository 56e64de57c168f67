"""A push into FP8, and rollouts over a QLoRA trainer's own base: python benchmarks/formats.py

It reads the GPU's free memory, so it needs the GPU to itself.
"""

from __future__ import annotations

import argparse
import gc

import torch
from handover import used_gib
from peft import LoraConfig, get_peft_model
from sync import gap, random_trainer, time_pushes
from throughput import timed_rollout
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


def qlora(trainer: torch.nn.Module, workloads: list[str]) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    before = used_gib()
    with RolloutEngine(trainer, share_weights=True) as engine:
        distance = gap(trainer, engine)
        torch.cuda.empty_cache()
        print(f"NF4, with the KV cache released: {used_gib() - before:.2f} GiB more than the trainer alone")
        print(f"  logprob gap to the trainer: {distance:.3f}; a push: {time_pushes(WeightSync(trainer, engine))}")
        with engine.awake():
            for name in workloads:
                timed_rollout(engine, WORKLOADS[name], seed=99, cap=16)
                print(f"  {name}: {timed_rollout(engine, WORKLOADS[name], seed=0):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["single", "reasoning"])
    args = parser.parse_args()
    model = random_trainer(MODELS[args.model])
    pushes(model)
    model = with_qlora(model)
    qlora(model, args.workloads)
