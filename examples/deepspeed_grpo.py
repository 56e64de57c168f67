"""TRL's GRPO on a sharded model, with an engine on each rank. SmolLM2 learns to answer a sum, and then to stop.

accelerate launch --config_file examples/zero3.yaml examples/deepspeed_grpo.py [--steps N]
accelerate launch --config_file examples/fsdp2.yaml examples/deepspeed_grpo.py [--steps N]
"""

import argparse
import re

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from integrations.trl import use_rollout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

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


on_gpu = torch.cuda.is_available()
config = GRPOConfig(
    max_steps=args.steps,
    learning_rate=1e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=8,
    num_generations=8,
    max_completion_length=12,
    model_init_kwargs={"dtype": "float32"},
    bf16=on_gpu,
    use_cpu=not on_gpu,  # without it, each rank on the CPU takes itself for the only one
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
)
trainer = GRPOTrainer(args.model, correct, config, Dataset.from_list(sums), processing_class=tokenizer)
use_rollout(trainer)
trainer.train()

trainer.accelerator.print("step  reward  largest logprob gap")
for log in trainer.state.log_history[:-1]:
    trainer.accelerator.print(f"{log['step']:4}  {log['reward']:6.2f}  {log['rollout/logprob_gap_max']:.1e}")
