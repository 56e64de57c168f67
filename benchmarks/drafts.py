"""What drafts cost on random weights, where hardly any is right, and what they gain on a real model's own text."""

from __future__ import annotations

import argparse
import inspect
import json
import random
import textwrap
import time
from contextlib import ExitStack
from typing import Any

from throughput import random_engine
from workloads import MODELS

from rollout import RolloutEngine
from rollout.common.step import DRAFT_SHAPES

QUESTIONS = [
    "A shop sells pencils at 3 for 45 cents. How much do 14 pencils cost?",
    "A train travels 180 km in 2 hours and then 90 km in 3 hours. What is its mean speed?",
    "The sum of three consecutive odd numbers is 111. What is the largest of them?",
    "A tank fills in 6 hours through one pipe and in 4 hours through another. How long do both take together?",
    "How many ways are there to choose 3 of 8 books, if two of them may not be chosen together?",
    "A rectangle's length is twice its width, and its area is 98. What is its perimeter?",
    "If 5x + 7 = 3x - 9, what is x squared?",
    "A price rises by 20% and then falls by 20%. By what share has it changed?",
]
PASSAGES = [
    "The comittee met on monday to discuss the budjet for next year. Several members was worried that the cost of "
    "repairing the roof would leave to little money for the library. After a long debate they agreed to ask three "
    "builders for a estimate, and to meet again in two weeks. The treasurer will also write to the council, who has "
    "helped in the past, and ask wether any grant is availible.",
    "Bread is made from flour, water, salt and yeast. First the ingredients is mixed and kneaded untill the dough is "
    "smooth. Then it is left to rise in a warm place for about a hour, while the yeast turn sugar into gas. The dough "
    "is shaped, left to rise a second time, and baked in a hot oven. A loaf is done when it sound hollow if you tap "
    "it's base, and it should cool befor it is cut.",
    "The river begins in the hills north of the town and flow south for ninety kilometers before it reach the sea. In "
    "spring, melting snow makes it rise quick, and the low feilds on both banks are often flooded. Farmers has learned "
    "to plant late. A stone bridge, built two hundred years ago, is still the only place were trucks can cross.",
    "Dear team, the release is planed for Thursday morning. Please merge you're last changes by Tuesday evening, so "
    "that we has a full day for testing. If you find a serious problem, tell me strait away rather then trying to fix "
    "it alone. On Friday we will meet to talk about what went good and what we should do diffrently next time.",
]
FUNCTIONS = [textwrap.dedent, textwrap.indent, textwrap.shorten, inspect.cleandoc]
TASKS = {
    "reasoning": [f"{question} Think step by step, and check your answer." for question in QUESTIONS],
    "rewrite code": [
        f"```python\n{inspect.getsource(function)}```\nRewrite this function with type hints. {how}"
        for function in FUNCTIONS
        for how in ("Give the whole code.", "Keep everything else as it is.")
    ],
    "rewrite text": [
        f"{how}\n\n{passage}"
        for passage in PASSAGES
        for how in ("Correct the spelling and grammar of this text.", "Repeat this text with its mistakes fixed.")
    ],
}
# The ranking of drafts was fitted on samples of the tasks above, and on none of these.
HELD_OUT = [
    "Explain how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A farmer has 17 sheep and buys twice as many again. He then sells 9. How many are left? Show your work.",
    "Write a short story about a lost umbrella.",
    "Give a plan for learning to swim in four weeks.",
    "Write an SQL query for the three customers with the most orders, and say how it works.",
    "Compare trains and aeroplanes for journeys of 500 km.",
    "Is 221 a prime number? Reason carefully.",
]
TASKS["held out"] = HELD_OUT


def timed(engine: RolloutEngine, prompts: list[list[int]], **sampling: Any) -> tuple[float, float, dict[str, int]]:
    """Seconds for the call, and from when half of its samples had ended; and what the counters gained."""
    with engine.awake():  # which also forgets earlier calls' samples, from which drafts would be taken
        before, replies, after = engine.stats(), engine.generate(None, sampling, prompts), engine.stats()
    ends = sorted(reply["meta_info"]["e2e_latency"] for reply in replies)
    counts = {name: after[name] - before[name] for name in ("generated_tokens", "draft_steps", "accepted_tokens")}
    return ends[-1], ends[-1] - ends[(len(ends) - 1) // 2], counts


def costs(model: str) -> None:
    chance = random.Random(0)
    with random_engine(MODELS[model], speculation="off") as plain, random_engine(MODELS[model], speculation="on") as on:
        for rows, width, _ in DRAFT_SHAPES:
            prompts = [[chance.randrange(1000, 100000) for _ in range(1000)] for _ in range(rows)]
            steps = []
            for engine in (plain, on):
                seconds = []
                for count in (8, 72) * 3:  # the first two fill the prefix cache
                    start = time.perf_counter()
                    engine.rollout(prompts, max_new_tokens=count, ignore_eos=True)
                    seconds.append(time.perf_counter() - start)
                steps.append((min(seconds[3::2]) - min(seconds[2::2])) / 64)
            print(f"{model} {rows:2} rows x {width}: a plain step {1e3 * steps[0]:.2f} ms, x{steps[1] / steps[0]:.2f}")


def gains(args: argparse.Namespace) -> None:
    model, modes, options, seeds = args.model, args.modes, args.options, args.seeds
    with ExitStack() as stack:
        engines = [stack.enter_context(RolloutEngine(model, speculation=mode, **options)) for mode in modes]
        for engine in engines:
            timed(engine, [engine.tokenize("Hello")], max_new_tokens=16)
        for task in args.tasks:
            chats = [engines[0].tokenize([{"role": "user", "content": text}]) for text in TASKS[task]]
            for temperature in (1.0, 0.6):
                for mode, engine in zip(modes, engines, strict=True):
                    sampling = {"n": args.samples, "temperature": temperature, "max_new_tokens": args.max_new_tokens}
                    whole, tail, counts = zip(
                        *(timed(engine, chats, seed=seed, **sampling) for seed in range(seeds)), strict=True
                    )
                    tokens, steps, accepted = (sum(each[name] for each in counts) for name in counts[0])
                    print(
                        f"{task:12} T={temperature} {mode:4} {sum(whole):6.3f} s, tail {sum(tail):6.3f} s, "
                        f"{tokens} tokens, {steps} verifications, {accepted / max(steps, 1):.2f} accepted in each"
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--costs", nargs="*", choices=MODELS, default=[])
    parser.add_argument("--model", help="for the gains, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--options", type=json.loads, default={}, help="that model's engine's, as JSON")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", default=["off", "auto", "on"], help="of the option speculation")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=1024)
    args = parser.parse_args()
    for model in args.costs:
        costs(model)
    if args.model:
        gains(args)


if __name__ == "__main__":
    main()
