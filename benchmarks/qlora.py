"""A QLoRA engine's logprob gap to its trainer in bf16, beside transformers' own: python benchmarks/qlora.py"""

from __future__ import annotations

import argparse
from itertools import chain

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

from rollout import RolloutEngine

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "A train covers 120 km in 90 minutes. How fast is it?",
    "Tell a story about a lighthouse.",
)


def load(name: str) -> torch.nn.Module:
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, quantization_config=settings)
    model: torch.nn.Module = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    for key, parameter in model.named_parameters():
        if "lora_" in key:  # in bf16, as TRL has it, and with a B that is not zero, as after training
            parameter.data = (parameter.data + ("lora_B" in key) * 0.003 * torch.randn_like(parameter)).bfloat16()
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    return model.eval()


@torch.no_grad()
def score(model: torch.nn.Module, prompts: list[list[int]], completions: list[list[int]], step: int) -> torch.Tensor:
    """Of one batch that is padded on the right, `step` columns at a time."""
    rows = [torch.tensor(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(next(model.parameters()).device)
    cache = DynamicCache()
    logits = torch.cat([model(part, past_key_values=cache).logits for part in ids[:, :-1].split(step, 1)], 1)
    chosen = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].cpu()
    return torch.cat([own[len(p) - 1 : len(row) - 1] for own, p, row in zip(chosen, prompts, rows, strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    model = load(parser.parse_args().model)
    with RolloutEngine(model, share_weights=True) as engine:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        batch = engine.rollout(chats, n=4, max_new_tokens=64, seed=0)
    prompts, completions, whole = batch.prompt_ids, batch.completion_ids, 1 << 20
    trainer = score(model, prompts, completions, whole)
    others = {
        "the engine": torch.tensor([*chain(*batch.logprobs)]),
        "transformers, a sample at a time": torch.cat(
            [score(model, [p], [c], whole) for p, c in zip(prompts, completions, strict=True)]
        ),
        "transformers, a token at a time": score(model, prompts, completions, 1),
    }
    print(f"{len(trainer)} tokens, against transformers on the whole batch")
    for name, logprobs in others.items():
        gaps = (logprobs - trainer).abs()
        print(f"{name}: mean gap {gaps.mean():.4f}, largest {gaps.max():.2f}")
