"""A loss of your own in transformers' Trainer: SmolLM2 learns to answer a sum correctly, and then to stop.

python examples/trainer_callback.py [--steps N]
"""

import argparse
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from integrations.hf_trainer import RolloutCallback
from rollout import token_logprobs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()

SAMPLES, MAX_NEW_TOKENS = 8, 12
sums = [(a, b) for a in range(1, 10) for b in range(1, 10)]
held_out, training = sums[::7], [pair for pair in sums if pair not in sums[::7]]


def chat(a, b):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a}+{b}?"}]


def is_right(prompt, reply):
    answer = sum(map(int, re.findall(r"\d+", prompt[-1]["content"])))
    return re.findall(r"\d+", reply)[-1:] == [str(answer)]


def accuracy(prompts, replies):
    return {"accuracy": sum(map(is_right, prompts, replies)) / len(replies)}


rollouts = RolloutCallback(
    eval_prompts=[chat(*pair) for pair in held_out],
    eval_sampling={"n": 4, "max_new_tokens": MAX_NEW_TOKENS},
    eval_metric=accuracy,
)


class Reinforce(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        prompts = [chat(*pair) for pair in inputs["pairs"].tolist()]
        batch = rollouts.rollout(prompts, n=SAMPLES, max_new_tokens=MAX_NEW_TOKENS)
        right = [is_right(prompts[row // SAMPLES], text) for row, text in enumerate(batch.texts)]
        ended = [reason == "stop" for reason in batch.finish_reasons]
        rewards = (torch.tensor(right) & torch.tensor(ended)).float().view(-1, SAMPLES).to(self.args.device)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)

        logprobs = token_logprobs(model, batch.prompt_ids, batch.completion_ids)  # 0 in the padding
        return -(advantages * logprobs).sum() / sum(map(len, batch.completion_ids))


on_gpu = torch.cuda.is_available()
config = TrainingArguments(
    max_steps=args.steps,
    learning_rate=1e-5,
    lr_scheduler_type="constant",
    per_device_train_batch_size=2,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=1,
    save_strategy="no",
)
trainer = Reinforce(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    config,
    data_collator=lambda pairs: {"pairs": torch.tensor(pairs)},
    train_dataset=training,
    eval_dataset=[],  # there is no loss to evaluate, only the callback's prompts
    processing_class=AutoTokenizer.from_pretrained(args.model),
    callbacks=[rollouts],
)
before = trainer.evaluate()["eval_accuracy"]
trainer.train()
print(f"Held-out accuracy: {before:.2f} before, {trainer.evaluate()['eval_accuracy']:.2f} after")
