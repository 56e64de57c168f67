"""RLHF with two engines: one generates for TRL's GRPO, and one runs the reward model.

python examples/rlhf.py [--steps N] [--reward-model NAME]

Without --reward-model, it first fits a toy one: a head on the frozen policy, from made-up pairs in which the brief
reply wins. That model learns nothing about whether a sum is right.
"""

import argparse
import random

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from integrations.trl import use_rollout
from rollout import RolloutEngine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--reward-model", help="a sequence classifier with one label and a chat template")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
tokenizer = AutoTokenizer.from_pretrained(args.model)
sums = [(a, b) for a in range(1, 10) for b in range(1, 10)]
BRIEF = ["{c}", "{c}.", "{a}+{b} = {c}", "It is {c}."]
WORDY = ["To find the sum of {a} and {b}, we", "The answer is {c}. This is because", "{a}+{b} is a sum, which means"]


def chat(a, b, *replies):
    answers = [{"role": "assistant", "content": reply.format(a=a, b=b, c=a + b)} for reply in replies]
    return [{"role": "user", "content": f"What is {a}+{b}?"}, *answers]


def toy_reward_model():
    torch.manual_seed(0)
    chance = random.Random(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    ).to("cuda" if on_gpu else "cpu")
    model.base_model.requires_grad_(False)
    optimizer = torch.optim.Adam(model.score.parameters(), lr=1e-2)
    for _ in range(10):
        chats = [chat(*pair, chance.choice(kind)) for pair in chance.sample(sums, 4) for kind in (BRIEF, WORDY)]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(model.device)
        chosen, rejected = model(**inputs).logits.view(-1, 2).T
        (-torch.nn.functional.logsigmoid(chosen - rejected).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


config = GRPOConfig(
    max_steps=args.steps,
    learning_rate=1e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=12,
    beta=0.02,  # keeps the policy near the text on which the reward model can be trusted
    model_init_kwargs={"dtype": "float32"},
    bf16=on_gpu,
    use_cpu=not on_gpu,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
)

# Between calls, an engine that scores holds only its weights.
with RolloutEngine(args.reward_model or toy_reward_model()) as judge:

    def preference(prompts, completions, **_):
        return judge.score([prompt + reply for prompt, reply in zip(prompts, completions, strict=True)])

    data = Dataset.from_list([{"prompt": chat(a, b)} for a, b in sums])
    trainer = GRPOTrainer(args.model, preference, config, data, processing_class=tokenizer)
    use_rollout(trainer)
    trainer.train()

print("step  reward  tokens in a reply")
for log in trainer.state.log_history[:-1]:
    print(f"{log['step']:4}  {log['reward']:6.2f}  {log['completions/mean_length']:.1f}")
