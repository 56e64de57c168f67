"""TRL's asynchronous GRPO, with a server beside it on the GPU: SmolLM2 learns to answer a sum.

python examples/trl_async_grpo.py [--steps N]
"""

import argparse
import re

from datasets import Dataset
from trl import AsyncGRPOConfig, AsyncGRPOTrainer

from integrations.trl import use_rollout


def correct(completions, answer, **_):
    """1 if the reply's last number is the sum."""
    return [
        float(re.findall(r"\d+", reply[0]["content"])[-1:] == [expected])
        for reply, expected in zip(completions, answer, strict=True)
    ]


if __name__ == "__main__":  # TRL generates in another process, which imports this file for the reward
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    system = {"role": "system", "content": "Be brief."}
    sums = [
        {"prompt": [system, {"role": "user", "content": f"What is {a}+{b}?"}], "answer": str(a + b)}
        for a in range(1, 10)
        for b in range(1, 10)
    ]
    config = AsyncGRPOConfig(
        "async-grpo",
        max_steps=args.steps,
        learning_rate=1e-5,
        max_completion_length=12,
        token_budget=256,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = AsyncGRPOTrainer(args.model, correct, config, Dataset.from_list(sums))
    use_rollout(trainer)
    trainer.train()
