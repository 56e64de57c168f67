"""Episodes in which the model calls a calculator, as token ids with a mask of the model's own.

python examples/multi_turn.py [--episodes N]

An episode only ever appends ids. Tokenising the chat anew for each turn could split the model's text in another way
than it was drawn, which would miss the prefix cache and train on tokens that the model never chose.
"""

import argparse
import asyncio
import operator
import random
import re

from rollout import RolloutEngine

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--episodes", type=int, default=4)
parser.add_argument("--max-turns", type=int, default=3)
parser.add_argument("--max-new-tokens", type=int, default=24, help="in a turn")
args = parser.parse_args()

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
SHOTS = [{"role": "system", "content": "Use the calculator."}]
for shown, result in (("52 * 17", 884), ("903 - 48", 855), ("7 + 615", 622)):
    turns = [f"What is {shown}?", f"calc({shown})", f"Result: {result}", f"The answer is {result}."]
    SHOTS += [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, turns, strict=True)]


def respond(text, finish_reason):
    """What the environment says to a turn. None ends the episode."""
    if finish_reason == "length":
        return "That was too long. Try again."
    call = re.search(r"calc\((\d+) *([-+*]) *(\d+)\)", text)
    return call and f"Result: {OPERATORS[call[2]](int(call[1]), int(call[3]))}"


def between_turns(tokenizer, last_token, response):
    """The template's ids from the end of the model's text to the start of its next turn."""
    mark = "(the model's text)"
    chat = [SHOTS[1], {"role": "assistant", "content": mark}, {"role": "user", "content": response}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text.partition(mark)[2], add_special_tokens=False)
    # They begin with the token that ends a turn. The model has drawn that itself, unless it was cut off.
    return ids[1:] if ids[0] == last_token else ids


async def episode(engine, question, seed):
    """`mask` is 1 for the tokens that the model drew, and `logprobs` is 0 for the others."""
    ids, mask, logprobs, said = [], [], [], [question]
    given = engine.tokenize([*SHOTS, {"role": "user", "content": question}])
    for turn in range(args.max_turns):
        batch = await engine.async_rollout(
            [ids + given], max_new_tokens=args.max_new_tokens, temperature=0.5, seed=seed * args.max_turns + turn
        )
        drawn = batch.completion_ids[0]
        ids += given + drawn
        mask += [0] * len(given) + [1] * len(drawn)
        logprobs += [0.0] * len(given) + batch.logprobs[0]
        said.append(batch.texts[0])
        response = respond(batch.texts[0], batch.finish_reasons[0])
        if response is None or turn == args.max_turns - 1:
            break
        said.append(response)
        given = between_turns(engine.tokenizer, drawn[-1], response)
    return {"ids": ids, "mask": mask, "logprobs": logprobs, "said": said}


async def play(engine, questions):
    """No episode waits for another's turn, and the engine batches those that are generating."""
    return await asyncio.gather(*(episode(engine, question, seed) for seed, question in enumerate(questions)))


chance = random.Random(0)
sums = [(chance.randrange(100, 1000), "*+-"[i % 3], chance.randrange(10, 100)) for i in range(args.episodes)]
with RolloutEngine(args.model) as engine:
    episodes = asyncio.run(play(engine, [f"What is {a} {sign} {b}?" for a, sign, b in sums]))
    stats = engine.stats()

for each in episodes:
    print(f"{' | '.join(each['said'])}  ({sum(each['mask'])} of {len(each['ids'])} tokens are the model's)")
share = stats["cached_tokens"] / (stats["cached_tokens"] + stats["prefilled_tokens"])
print(f"{share:.0%} of the prompt tokens came from the prefix cache")
