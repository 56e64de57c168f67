"""GRPO's tool-calling turns. Those on two ranks are in trainer_scenarios.py."""

from copy import deepcopy
from itertools import groupby, pairwise
from typing import NamedTuple

import pytest
import tool_use
from tool_use import CALL, CHATS
from training import logged
from trl_training import assert_on_policy, trainer_for

from integrations.trl import rollout_func, use_rollout
from rollout import Rollouts

pytestmark = pytest.mark.filterwarnings("error::integrations.drift.DriftWarning")

*RESULT, ASSISTANT = tool_use.tokenizer().encode("tool b c <|im_end|> assistant")
PAGE = 4


class Turn(NamedTuple):
    batch: Rollouts
    cached: int


def train(tmp_path, monkeypatch, context_length=None, **changes):
    """The trainer, and for each step its turns and the rows that its loss got: (ids, tool mask)."""
    settings = {"per_device_train_batch_size": 16, "max_completion_length": 40, "max_steps": 2, **changes}
    trainer = trainer_for(tmp_path, model=tool_use.policy(), prompts=CHATS, extras=tool_use.parts(), **settings)
    callback = use_rollout(trainer, page_size=PAGE, context_length=context_length)
    rollout, compute_loss, turns, steps = callback.rollout, trainer.compute_loss, [], []

    def note_turn(*args, **kwargs):
        before = callback.engine.stats()["cached_tokens"]
        batch = rollout(*args, **kwargs)
        cached = callback.engine.stats()["cached_tokens"] - before
        turns.append(Turn(deepcopy(batch), cached))  # TRL writes into its lists
        return batch

    def note_step(model, inputs, **kwargs):
        assert callback.engine.stats()["bytes"]["kv_cache"] == 0
        rows = zip(inputs["completion_ids"], inputs["tool_mask"], inputs["completion_mask"].bool(), strict=True)
        steps.append((turns.copy(), [(ids[real].tolist(), mask[real].tolist()) for ids, mask, real in rows]))
        turns.clear()
        return compute_loss(model, inputs, **kwargs)

    monkeypatch.setattr(callback, "rollout", note_turn)
    monkeypatch.setattr(trainer, "compute_loss", note_step)
    trainer.train()
    assert_on_policy(trainer, steps=2)
    assert logged(trainer, "sampling/importance_sampling_ratio/min") == pytest.approx([1, 1], abs=1e-3)
    return trainer, steps


def tool_turns(ids, mask):
    """Each run of masked tokens, after the run of the model's own before it."""
    runs = [[token for token, _ in run] for _, run in groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])]
    return zip(runs[::2], runs[1::2], strict=False)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.2, "top_p": 0.9}], ids=str)
def test_every_turn_is_on_policy_and_builds_on_the_one_before(tmp_path, monkeypatch, sampling):
    trainer, steps = train(tmp_path, monkeypatch, **sampling)
    assert logged(trainer, "tools/failure_frequency") == [0, 0]
    assert max(len(turns) for turns, _ in steps) >= 3
    for (first, *later), rows in steps:
        assert 0 < len(later[0].batch) < len(first.batch)
        assert all(bool(turn.batch.candidates) == ("top_p" in sampling) for turn in (first, *later))
        results = [result for row in rows for result in tool_turns(*row)]
        assert len(results) == sum(len(turn.batch) for turn in later)
        for asking, result in results:
            assert CALL in asking
            assert result == RESULT * (len(result) // len(RESULT)) + [ASSISTANT]
        for before, turn in pairwise([first, *later]):
            drawn = [p + c for p, c in zip(before.batch.prompt_ids, before.batch.completion_ids, strict=True)]
            prompts = set(map(tuple, turn.batch.prompt_ids))
            known = [max(len(ids) for ids in drawn if tuple(ids) == prompt[: len(ids)]) for prompt in prompts]
            assert turn.cached >= sum((length - 1) // PAGE * PAGE for length in known) > 0  # the last token has no KV


def test_turns_end_at_the_engines_context(tmp_path, monkeypatch):
    _, steps = train(tmp_path, monkeypatch, context_length=28)
    prompt = len(steps[0][0][0].batch.prompt_ids[0])
    rows = [row for _, rows in steps for row in rows]
    assert max(prompt + len(ids) for ids, mask in rows if 0 in mask) == max(prompt + len(ids) for ids, _ in rows) == 28
    assert any(CALL in ids and 0 not in mask for ids, mask in rows)  # its result had no room


def test_the_public_seam_refuses_tools(tmp_path):
    extras = {**tool_use.parts(), "rollout_func": rollout_func}
    with pytest.raises(ValueError, match="use use_rollout"):
        trainer_for(tmp_path, model=tool_use.policy(), prompts=CHATS, extras=extras).train()
