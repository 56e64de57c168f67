"""GRPO on an agent that knows only the `openai` package: SmolLM2 learns to ask a calculator, and to report its answer.

python examples/agent.py [--steps N]

Each episode gets a session's base URL, and the trainer reads from that session what the model drew.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
from pathlib import Path
from typing import Any

import aiohttp
import openai
import torch
from transformers import AutoModelForCausalLM

from rollout import RolloutClient, token_logprobs
from weight_sync import WeightSync

ON_GPU = torch.cuda.is_available()
STEPS, PROBLEMS_PER_STEP, EPISODES = (40, 8, 8) if ON_GPU else (6, 1, 8)

Json = dict[str, Any]

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": NUMBERS}}]


def worked_example(a: int, b: int) -> list[Json]:
    """SmolLM2-135M was not trained on tools, so it needs to be shown."""
    function = {"name": "multiply", "arguments": json.dumps({"a": a, "b": b})}
    return [
        {"role": "user", "content": f"What is {a} times {b}?"},
        {"role": "assistant", "tool_calls": [{"id": "shown", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "shown", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def multiply(arguments: str) -> str:
    given = json.loads(arguments)
    a, b = given.get("a"), given.get("b")
    return str(a * b) if isinstance(a, int) and isinstance(b, int) else "a and b must be integers"


async def agent(client: openai.AsyncOpenAI, question: str) -> str:
    """An ordinary agent, with nothing in it for training."""
    messages: list[Any] = [*worked_example(52, 17), {"role": "user", "content": question}]
    for _ in range(2):
        reply = await client.chat.completions.create(model="default", messages=messages, tools=TOOLS, max_tokens=40)
        message = reply.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": multiply(call.function.arguments)})
    return message.content or ""


async def play(server: RolloutClient, problems: list[tuple[int, int]]) -> list[tuple[float, list[Json]]]:
    """The reward and the trajectories of each episode."""

    async def episode(name: int, a: int, b: int) -> tuple[float, list[Json]]:
        url = f"{server.url}/sessions/{name}"
        answer = await agent(client.with_options(base_url=f"{url}/v1"), f"What is {a} times {b}?")
        async with http.get(url) as response:
            trajectories = (await response.json())["trajectories"]
        async with http.delete(url):
            return float(re.findall(r"\d+", answer)[-1:] == [str(a * b)]), trajectories

    async with (
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as client,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {server.api_key}"}, raise_for_status=True) as http,
    ):
        repeated = [problem for problem in problems for _ in range(EPISODES)]
        return await asyncio.gather(*(episode(name, *problem) for name, problem in enumerate(repeated)))


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rows: list[tuple[float, Json]]) -> float:
    """One step on trajectories with their advantages. Returns the mean gap to the sampler's logprobs."""
    starts = [trajectory["loss_mask"].index(1) for _, trajectory in rows]  # a group shares what is before them

    def after_prompt(key: str) -> list[list[Any]]:
        return [trajectory[key][start:] for (_, trajectory), start in zip(rows, starts, strict=True)]

    def padded(key: str) -> torch.Tensor:
        tensors = [torch.tensor(values, device=model.device) for values in after_prompt(key)]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    prompts = [trajectory["input_ids"][:start] for (_, trajectory), start in zip(rows, starts, strict=True)]
    with torch.autocast(model.device.type, torch.bfloat16, enabled=ON_GPU):
        logprobs = token_logprobs(model, prompts, after_prompt("input_ids"))  # [trajectories, tokens]
    mask = padded("loss_mask")
    gap = (logprobs.detach() - padded("logprobs")) * mask
    advantages = torch.tensor([[advantage] for advantage, _ in rows], device=model.device)
    (-(advantages * gap.exp().clamp(max=2) * mask * logprobs).sum() / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return (gap.abs().sum() / mask.sum()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to("cuda" if ON_GPU else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)
    options = {"dtype": "bfloat16" if ON_GPU else "float32", "context_length": 1024, "random_seed": args.seed}
    chance = random.Random(args.seed)
    with RolloutClient.launch(args.model, chat_template=Path(__file__).with_suffix(".jinja"), **options) as server:
        sync = WeightSync(model, server)
        print("step  reward  logprob gap  trajectories")
        for step in range(1, args.steps + 1):
            problems = [(chance.randrange(11, 100), chance.randrange(11, 100)) for _ in range(PROBLEMS_PER_STEP)]
            with server.awake():  # KV memory exists only inside this block
                episodes = asyncio.run(play(server, problems))
            rewards = torch.tensor([reward for reward, _ in episodes]).view(-1, EPISODES)
            advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
            rows = [(a, each) for a, (_, own) in zip(advantages.tolist(), episodes, strict=True) for each in own]
            gap = learn(model, optimizer, rows)
            sync.push()
            print(f"{step:4}  {rewards.mean():6.2f}  {gap:11.1e}  {len(rows):12}", flush=True)


if __name__ == "__main__":
    main()
