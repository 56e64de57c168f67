"""TRL's GRPO: SmolLM2 learns to answer a sum correctly, and then to stop.

python examples/trl_grpo.py [--steps N] [--trl-generation] [--format fp8|fp8_cache|nf4|fp4]
"""

import argparse
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, BitsAndBytesConfig
from trl import GRPOConfig, GRPOTrainer

from integrations.trl import use_rollout

IN_FP8 = {"fp8": {"quantization": "fp8"}, "fp8_cache": {"kv_cache_dtype": "fp8_e4m3"}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--trl-generation", action="store_true", help="generate with transformers, for comparison")
parser.add_argument(
    "--format", choices=["fp8", "fp8_cache", "nf4", "fp4"], help="FP8 in the engine, or QLoRA on bitsandbytes' 4 bits"
)
args = parser.parse_args()
if args.trl_generation and args.format in IN_FP8:
    parser.error("fp8 is the engine's format, so it does not go with --trl-generation")

tokenizer = AutoTokenizer.from_pretrained(args.model)
system = {"role": "system", "content": "Be brief."}
sums = [
    {"prompt": [system, {"role": "user", "content": f"What is {a}+{b}?"}], "answer": str(a + b)}
    for a in range(1, 10)
    for b in range(1, 10)
]


def correct(completions, completion_ids, answer, **_):
    """1 if the reply ended by itself and its last number is the sum."""
    return [
        float(ids[-1] == tokenizer.eos_token_id and re.findall(r"\d+", reply[0]["content"])[-1:] == [expected])
        for reply, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


on_gpu, qlora = torch.cuda.is_available(), args.format in ("nf4", "fp4")
loading = {"dtype": "float32"}
if qlora:
    loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=args.format)
config = GRPOConfig(
    max_steps=args.steps,
    learning_rate=5e-4 if qlora else 1e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=12,
    model_init_kwargs=loading,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
)
adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if qlora else None
trainer = GRPOTrainer(
    args.model, correct, config, Dataset.from_list(sums), processing_class=tokenizer, peft_config=adapter
)
if not args.trl_generation:
    use_rollout(trainer, **IN_FP8.get(args.format, {}))
trainer.train()

print("step  reward  seconds  largest logprob gap")
for log in trainer.state.log_history[:-1]:
    gap = "" if args.trl_generation else f"{log['rollout/logprob_gap_max']:.1e}"
    print(f"{log['step']:4}  {log['reward']:6.2f}  {log['step_time']:7.2f}  {gap}")
