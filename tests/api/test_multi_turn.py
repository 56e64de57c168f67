"""examples/multi_turn.py, against transformers' forward pass and chat template."""

import re
import runpy
import sys
from itertools import compress
from pathlib import Path

import pytest
import torch
from support import SMOLLM, reference_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutEngine

pytestmark = pytest.mark.hub

EXAMPLE = Path(__file__).parents[2] / "examples" / "multi_turn.py"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


@pytest.fixture
def play(model, monkeypatch):
    """Runs the example for one episode, and checks what holds for any."""
    turns, plain = [], RolloutEngine.async_rollout

    async def watched(engine, *arguments, **options):
        before = engine.stats()["cached_tokens"]
        batch = await plain(engine, *arguments, **options)
        stats = engine.stats()
        turns.append((batch.prompt_ids[0], batch.completion_ids[0], stats["cached_tokens"] - before))
        if len(turns) > 1:  # all whole pages of the turns so far, whose last token has not been computed
            computed = len(turns[-2][0]) + len(turns[-2][1]) - 1
            assert turns[-1][2] == computed - computed % stats["pages"]["size"]
        return batch

    def play(*flags):
        """The texts of the turns, the masked text, what the template adds at the end, and the share that was cached."""
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(RolloutEngine, "async_rollout", watched)
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--episodes=1", *flags])
        example = runpy.run_path(str(EXAMPLE))
        [episode] = example["episodes"]
        ids, mask, said = episode["ids"], episode["mask"], episode["said"]

        assert all(ids[: len(prompt) + len(drawn)] == prompt + drawn for prompt, drawn, _ in turns)
        places = [len(prompt) + offset for prompt, drawn, _ in turns for offset in range(len(drawn))]
        assert mask == [place in places for place in range(len(ids))]
        expected = reference_logprobs(model, ids[:1], ids[1:], 0.5) * torch.tensor(mask[1:])
        assert episode["logprobs"] == pytest.approx([0, *expected.tolist()], abs=1e-3)

        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        rendered = tokenizer.apply_chat_template(example["SHOTS"] + chat, return_dict=False)
        assert ids == rendered[: len(ids)]
        share = sum(cached for *_, cached in turns) / sum(len(prompt) for prompt, *_ in turns)
        return said, tokenizer.decode(list(compress(ids, mask))), tokenizer.decode(rendered[len(ids) :]), share

    return play


def test_the_model_uses_the_calculator(play, capsys):
    said, own, rest, share = play()
    a, b = map(int, re.fullmatch(r"What is (\d+) \* (\d+)\?", said[0]).groups())
    assert said[1:] == [f"calc({a} * {b})", f"Result: {a * b}", f"The answer is {a * b}."]
    assert (own, rest) == (f"{said[1]}<|im_end|>{said[3]}<|im_end|>", "\n")
    assert f"\n{share:.0%} of the prompt tokens" in capsys.readouterr().out


def test_a_turn_that_is_cut_off_is_closed_by_tokens_that_are_not_the_models(play):
    said, own, rest, _ = play("--max-new-tokens=3", "--max-turns=2")
    assert (len(said), own, rest) == (4, said[1] + said[3], "<|im_end|>\n")
