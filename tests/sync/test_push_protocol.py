"""The order in which WeightSync calls its receivers, seen by receivers that only keep a record."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from weight_sync import WeightSync


class Recorder:
    def __init__(self, log, weight_version=0, refuses=False):
        self.log, self.weight_version, self.refuses = log, weight_version, refuses
        self.lock = threading.Lock()

    @contextmanager
    def open_update(self, manifest, in_flight="wait"):
        if self.refuses:
            raise ValueError("wrong shape")
        assert self.lock.acquire(timeout=5), "deadlock"
        self.log.append(in_flight)
        time.sleep(0.002)  # lets another thread take the next engine
        try:
            yield self
        finally:
            self.lock.release()

    def write(self, bucket):
        self.log.append("write")

    def commit(self, version=None):
        self.log.append("commit")
        self.weight_version = int(version) if str(version).isdecimal() else self.weight_version + 1
        return self.weight_version


@pytest.fixture
def model():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))


def test_all_engines_open_then_all_are_written_then_all_commit(model):
    log = []
    first, second = Recorder(log), Recorder(log, weight_version=6)
    assert WeightSync(model, [first, second, first]).push(in_flight="abort") == 7
    assert log == ["abort", "abort", "write", "write", "commit", "commit"]
    assert first.weight_version == second.weight_version == 7


@pytest.mark.parametrize(("version", "expected"), [(None, 4), (0, 0), (9, 9), ("9", 9), ("best", 4)])
def test_versions(model, version, expected):
    assert WeightSync(model, Recorder([], weight_version=3)).push(version) == expected


def test_a_label_cannot_leave_engines_at_different_numbers(model):
    log = []
    with pytest.raises(ValueError, match="no common number"):
        WeightSync(model, [Recorder(log), Recorder(log, weight_version=6)]).push("best")
    assert "write" not in log


@pytest.mark.parametrize("refusing", [0, 1])
def test_one_refusal_leaves_every_engine_unwritten_and_unlocked(model, refusing):
    log = []
    engines = [Recorder(log, refuses=index == refusing) for index in range(2)]
    with pytest.raises(ValueError, match="wrong shape"):
        WeightSync(model, engines).push()
    assert "write" not in log
    assert not any(engine.lock.locked() for engine in engines)


def test_a_broken_adapter_disturbs_no_engine(model):
    log = []
    sync = WeightSync(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), Recorder(log))
    model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="adapter 'default'"):
        sync.push(in_flight="abort")
    assert not log


def test_threads_that_list_engines_in_opposite_orders_take_turns(model):
    engines = [Recorder([]), Recorder([])]
    syncs = [WeightSync(model, engines), WeightSync(model, engines[::-1])]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(WeightSync.push, syncs * 10)) == list(range(1, 21))


def test_bad_arguments(model):
    log = []
    engine = Recorder(log)
    for transport in ("ipc", "nccl", "pigeon"):
        with pytest.raises(ValueError, match=transport):
            WeightSync(model, engine, transport)
    for engines in ([], [engine, None], "a url", model):
        with pytest.raises(ValueError, match="engine"):
            WeightSync(model, engines)
    with pytest.raises(ValueError, match="torch module"):
        WeightSync(engine, model)
    sync = WeightSync(model, engine, "direct")
    for version in (-1, 1.5, True):
        with pytest.raises(ValueError, match="version"):
            sync.push(version)
    with pytest.raises(ValueError, match="in_flight"):
        sync.push(in_flight="later")
    assert not log


def test_push_after_close(model):
    with WeightSync(model, Recorder([])) as sync:
        sync.push()
    sync.close()
    with pytest.raises(RuntimeError, match="closed"):
        sync.push()
