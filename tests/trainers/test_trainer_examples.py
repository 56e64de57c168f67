"""The examples that need one process, on a tiny checkpoint. test_ranks.py runs deepspeed_grpo.py."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import zoo
from tiny_tokenizers import byte_level
from training import logged

EXAMPLES = Path(__file__).parents[2] / "examples"
GAP = "rollout/logprob_gap_max"


@pytest.fixture
def run(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, "--model", saved[0].folder, "--steps", "2", *flags])
        return runpy.run_path(str(EXAMPLES / name))

    return run


def assert_no_gap(trainer):
    assert [gap < 1e-4 for gap in logged(trainer, GAP)] == [True] * 2


def test_trl_grpo(run):
    example = run("trl_grpo.py")
    assert_no_gap(example["trainer"])
    replies, end = [[{"content": text}] for text in ("3+4=7", "7", "7, or 8")], example["tokenizer"].eos_token_id
    assert example["correct"](replies, [[end], [end + 9], [end]], ["7"] * 3) == [1, 0, 0]


def test_trl_grpo_with_trls_generation(run):
    trainer = run("trl_grpo.py", "--trl-generation")["trainer"]
    assert (len(logged(trainer, "reward")), logged(trainer, GAP)) == (2, [])


def test_trl_distillation(run, saved):
    assert_no_gap(run("trl_distillation.py", "--teacher", saved[1].folder)["trainer"])


def test_trainer_callback(run, capsys):
    example = run("trainer_callback.py")
    assert_no_gap(example["trainer"])
    assert "Held-out accuracy" in capsys.readouterr().out
    assert example["accuracy"]([example["chat"](3, 4)] * 2, ["3+4=7", "8"]) == {"accuracy": 0.5}


@pytest.mark.parametrize("named", [False, True], ids=["a toy reward model", "a named one"])
def test_rlhf(run, tmp_path, named):
    for part in (zoo.classifier("qwen3"), byte_level()):
        part.save_pretrained(tmp_path / "judge")
    trainer = run("rlhf.py", *["--reward-model", "judge"] * named)["trainer"]
    assert_no_gap(trainer)
    assert min(logged(trainer, "reward_std")) > 0
