import re

import pytest
import torch
from support import tiny_model

from rollout import RolloutEngine
from rollout.cli import main
from rollout.cli.checkup import Checkup
from rollout.models.parameters import Weights
from rollout.runner.runner import Runner
from rollout.scheduler.scheduler import Scheduler
from weight_sync import WeightSync


@pytest.fixture
def doctor(capsys):
    def run(*words, device="cpu"):
        code = main(["doctor", "--device", device, *map(str, words)])
        out, err = capsys.readouterr()
        assert "Traceback" not in out + err
        return code, dict(re.findall(r"^(\w+) +(ok|FAILED) ", out, re.MULTILINE)), out + err

    return run


def passing(*, but=()):
    return {name: "FAILED" if name in but else "ok" for name in ("start", "parity", "release", "sync")}


def shift_logprobs(monkeypatch, by):
    rollout = RolloutEngine.rollout

    def shifted(*args, **options):
        batch = rollout(*args, **options)
        batch.logprobs = [[logprob + by for logprob in row] for row in batch.logprobs]
        return batch

    monkeypatch.setattr(RolloutEngine, "rollout", shifted)


def test_a_sound_machine_passes_and_is_told_what_it_lacks(doctor, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    code, checks, text = doctor()
    assert (code, checks) == (0, passing())
    assert f"torch {torch.__version__.partition('+')[0]}" in text
    assert re.search("triton needs a GPU, .*a C compiler", text)
    assert "auto picks torch" in text


@pytest.mark.gpu
def test_a_gpu_passes(doctor):
    assert doctor(device="cuda")[:2] == (0, {**passing(), "bfloat16": "ok"})


def test_a_given_model_is_checked(doctor, tmp_path):
    tiny_model("llama", tie_word_embeddings=True, eos_token_id=5).save_pretrained(tmp_path)
    assert doctor(tmp_path)[:2] == (0, passing())
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    code, checks, text = doctor(tmp_path)
    assert (code, checks) == (1, {"start": "FAILED"})
    assert "not a whole safetensors file" in text


@pytest.mark.parametrize("by", [3e-4, float("nan")])
def test_wrong_logprobs_fail(doctor, monkeypatch, by):
    shift_logprobs(monkeypatch, by)
    assert doctor()[:2] == (1, passing(but=("parity", "release", "sync")))


def test_a_release_that_keeps_memory_fails(doctor, monkeypatch):
    release = Runner.release
    monkeypatch.setattr(Runner, "release", lambda runner, cache: release(runner, cache=False))
    assert doctor()[:2] == (1, passing(but=("release",)))


def test_a_resume_that_damages_the_weights_fails(doctor, monkeypatch):
    restore = Weights.restore

    def damaging(weights):
        restore(weights)
        weights.read("model.norm.weight")[0] = 2

    monkeypatch.setattr(Weights, "restore", damaging)
    assert doctor()[:2] == (1, passing(but=("release",)))


@pytest.mark.parametrize(("owner", "method"), [(WeightSync, "push"), (Scheduler, "change_weights")])
def test_a_lost_push_or_a_stale_prefix_cache_fails(doctor, monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: None)
    code, checks, text = doctor()
    assert (code, checks) == (1, passing(but=("sync",)))
    assert re.search(r" [1-9]\d* stale tokens", text)


def test_a_check_that_raises_is_one_line_and_the_next_still_runs(doctor, monkeypatch):
    def broken(*_):
        raise RuntimeError("the driver\nrefused")

    monkeypatch.setattr(RolloutEngine, "release_memory_occupation", broken)
    code, checks, text = doctor()
    assert (code, checks) == (1, passing(but=("release",)))
    assert "RuntimeError: the driver refused" in text


@pytest.mark.parametrize(("by", "passes"), [(0, True), (0.02, False)])
def test_the_check_of_bfloat16(monkeypatch, by, passes):
    shift_logprobs(monkeypatch, by)
    with Checkup(None, torch.device("cpu"), "auto") as checkup:
        passed, figures = checkup.half(torch.bfloat16)
    assert passed == passes, figures
