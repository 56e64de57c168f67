"""TRL's on-policy distillation: a student samples, and learns its teacher's distribution at each of its own tokens.

python examples/trl_distillation.py [--model STUDENT] [--teacher TEACHER] [--steps N]
"""

import argparse

import torch
from datasets import Dataset
from trl import DistillationConfig, DistillationTrainer

from integrations.trl import use_rollout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

sums = [{"prompt": [{"role": "user", "content": f"What is {a}+{b}?"}]} for a in range(1, 10) for b in range(1, 10)]
on_gpu = torch.cuda.is_available()
config = DistillationConfig(
    max_steps=args.steps,
    learning_rate=1e-5,
    max_completion_length=16,
    model_init_kwargs={"dtype": "float32"},
    teacher_model_init_kwargs={"dtype": "float32"},
    bf16=on_gpu,
    use_cpu=not on_gpu,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
)
trainer = DistillationTrainer(args.model, args.teacher, config, Dataset.from_list(sums))
use_rollout(trainer)
trainer.train()
