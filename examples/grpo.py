"""GRPO in plain PyTorch: SmolLM2 learns to answer a sum correctly, and then to stop.

python examples/grpo.py [--steps N] [--plot grpo.png]
"""

from __future__ import annotations

import argparse
import random
import re
import time

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutEngine, Rollouts, token_logprobs
from weight_sync import WeightSync

ON_GPU = torch.cuda.is_available()
STEPS, PROMPTS_PER_STEP = (60, 16) if ON_GPU else (12, 2)
SAMPLES, MAX_NEW_TOKENS, HELD_OUT = 8, 12, 16

Problem = tuple[int, int]


def sample(engine: RolloutEngine, problems: list[Problem], n: int) -> tuple[Rollouts, torch.Tensor]:
    """Replies, and their rewards [problems, n]: 1 if the reply ended by itself and its last number is the sum."""
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a}+{b}?"}]
        for a, b in problems
    ]
    with engine.awake():  # KV memory exists only inside this block
        batch = engine.rollout(chats, n=n, max_new_tokens=MAX_NEW_TOKENS)
    answers = [str(a + b) for a, b in problems for _ in range(n)]
    rewards = [
        reason == "stop" and re.findall(r"\d+", text)[-1:] == [answer]
        for text, reason, answer in zip(batch.texts, batch.finish_reasons, answers, strict=True)
    ]
    return batch, torch.tensor(rewards, dtype=torch.float32).view(-1, n)


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Rollouts, rewards: torch.Tensor) -> float:
    """One GRPO step. Returns the mean gap between the trainer's logprobs and the sampler's."""
    tensors = batch.to_tensors(model.device)
    mask = tensors["completion_mask"]
    # The trainer has to round its weights as the sampler does, or it would see updates that the sampler cannot.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=ON_GPU):
        logprobs = token_logprobs(model, batch.prompt_ids, batch.completion_ids)  # [samples, tokens]
    gap = (logprobs.detach() - tensors["logprobs"]) * mask

    # A sample is good if it beat its siblings. The ratio corrects for the sampler's rounding.
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    weights = advantages.view(-1, 1).to(model.device) * gap.exp().clamp(max=2) * mask
    (-(weights * logprobs).sum() / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return (gap.abs().sum() / mask.sum()).item()


def evaluate(engine: RolloutEngine, problems: list[Problem], when: str) -> float:
    batch, rewards = sample(engine, problems, n=4)
    a, b = problems[0]
    print(f"Held-out reward {when}: {rewards.mean():.2f}. What is {a}+{b}? {batch.texts[:3]}")
    return rewards.mean().item()


def plot(path: str, history: list[tuple[float, ...]], before: float, after: float) -> None:
    steps, (rewards, gaps, *seconds) = range(1, len(history) + 1), zip(*history, strict=True)
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3, subplot_kw={"xlabel": "step"})
    left.plot(steps, rewards, label="training")
    left.plot([0, len(history)], [before, after], "o", label="held out")
    left.set(title="Reward", ylim=(-0.05, 1.05))
    left.legend()
    middle.semilogy(steps, gaps)
    middle.set_title("Trainer-sampler logprob gap")
    right.stackplot(steps, *seconds, labels=["rollout", "train", "push"])
    right.set_title("Seconds")
    right.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--held-out", type=int, default=HELD_OUT, choices=range(1, 61), metavar="N", help="of 81 sums")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="grpo.png")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to("cuda" if ON_GPU else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    engine = RolloutEngine(model, tokenizer, dtype="bfloat16" if ON_GPU else "float32", random_seed=args.seed)
    sync = WeightSync(model, engine)
    print("Sampling on {device} in {dtype}, with {attention_backend} attention".format(**engine.stats()))

    chance = random.Random(args.seed)
    problems = chance.sample([(a, b) for a in range(1, 10) for b in range(1, 10)], k=81)
    held_out, training = problems[: args.held_out], problems[args.held_out :]
    before = evaluate(engine, held_out, "before")

    history = []
    print("step  reward  logprob gap  rollout s  train s  push s")
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        batch, rewards = sample(engine, chance.sample(training, PROMPTS_PER_STEP), n=SAMPLES)
        sampled = time.perf_counter()
        gap = learn(model, optimizer, batch, rewards)
        trained = time.perf_counter()
        sync.push()
        history.append((rewards.mean().item(), gap, sampled - start, trained - sampled, time.perf_counter() - trained))
        print("{:4}  {:6.2f}  {:11.1e}  {:9.2f}  {:7.2f}  {:6.3f}".format(step, *history[-1]), flush=True)

    plot(args.plot, history, before, evaluate(engine, held_out, "after"))
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
