"""Ctrl-C at every call of every command leaves right weights or a StateError, and no lock held."""

import itertools
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import PATIENCE, PROMPT, in_thread, settled_stats
from interrupts import Sweep, interrupt
from serving import with_adapter
from support import reference_logprobs, tiny_model

from rollout import StateError
from weight_sync import WeightSync

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:::peft")

OLD, NEW = (tiny_model(seed=seed, num_hidden_layers=1) for seed in range(2))
ADAPTED = with_adapter(OLD, targets=["v_proj"])
CONTEXT, COMPLETION = PROMPT[:17], PROMPT[17:20]
EXPECTED = {model: reference_logprobs(model, CONTEXT, COMPLETION) for model in (OLD, NEW, ADAPTED)}
SAMPLING = {"max_new_tokens": 2, "seed": 0}


def in_a_block(engine):
    with engine.awake():
        pass


def in_a_series(engine):
    tensors = list(NEW.state_dict().items())
    engine.begin_weight_update()
    engine.update_weights_from_tensor(tensors[:5])
    engine.update_weights_from_tensor(tensors[5:])
    engine.end_weight_update()


def release_and_resume(engine, **options):
    engine.release_memory_occupation(**options)
    engine.resume_memory_occupation()


def pause_and_continue(engine):
    engine.pause_generation("retract")
    engine.continue_generation()


def load_and_unload(engine):
    engine.load_lora_adapter("adapted", ADAPTED)
    engine.unload_lora_adapter("adapted")


def push_while_released(it):
    it.engine.release_memory_occupation(keep_weights=False)
    it.sync.push()


def read_a_stream(engine):
    for _ in engine.generate(input_ids=CONTEXT, sampling_params=SAMPLING, stream=True, rid="same"):
        pass


COMMANDS = {
    "release and resume": lambda it: release_and_resume(it.engine),
    "discard and resume": lambda it: release_and_resume(it.engine, keep_weights=False),
    "awake": lambda it: in_a_block(it.engine),
    "push": lambda it: it.sync.push(),
    "push while released": push_while_released,
    "tensors": lambda it: it.engine.update_weights_from_tensor(it.tensors),
    "series": lambda it: in_a_series(it.engine),
    "disk": lambda it: it.engine.update_weights_from_disk(it.folder),
    "adapter": lambda it: load_and_unload(it.engine),
    "pause": lambda it: pause_and_continue(it.engine),
    "abort": lambda it: it.engine.abort_request(abort_all=True),
    "flush": lambda it: it.engine.flush_cache(),
    "checksum": lambda it: it.engine.weights_checksum(),
    "stats": lambda it: it.engine.stats(),
    "rollout": lambda it: it.engine.rollout([CONTEXT], n=2, rid="same", **SAMPLING),
    "stream": lambda it: read_a_stream(it.engine),
    "logprobs": lambda it: it.engine.logprobs([CONTEXT], [COMPLETION]),
}


def assert_computes(engine, model, **options):
    [logprobs] = engine.logprobs([CONTEXT], [COMPLETION], **options)
    assert (torch.tensor(logprobs) - EXPECTED[model]).abs().max() < 1e-4


def assert_right_or_refused(engine):
    """The old weights are version 0, and the new ones any later version."""
    engine.resume_memory_occupation()
    engine.continue_generation()
    with suppress(StateError):
        assert_computes(engine, NEW if engine.weight_version else OLD)
        if engine.stats()["adapters"]:
            assert_computes(engine, ADAPTED, lora_path="adapted")
            engine.unload_lora_adapter("adapted")


@pytest.mark.parametrize("name", COMMANDS)
def test_at_every_call_of_a_command(make_engine, tmp_path, name):
    NEW.save_pretrained(tmp_path)
    engine = make_engine(OLD, max_running_requests=4, chunked_prefill_size=32, max_total_tokens=256)
    it = SimpleNamespace(engine=engine, sync=WeightSync(NEW, engine), tensors=NEW.state_dict(), folder=tmp_path)
    back, sweep = WeightSync(OLD, engine), Sweep()
    while True:
        reached, kept = sweep.interrupt(partial(COMMANDS[name], it))  # a notebook keeps the traceback
        assert (torch.is_grad_enabled(), torch.is_inference_mode_enabled()) == (True, False)
        in_thread(assert_right_or_refused, engine).result(PATIENCE)
        engine.resume_memory_occupation()  # the end of an interrupted block may have come after the other thread's
        if engine.weight_version or engine.stats()["state"] != "ready" or name == "series":
            back.push(0)
        assert_computes(engine, OLD)
        if not reached:
            break
        del kept
    assert sweep.step > 10
    in_a_block(engine)
    assert settled_stats(engine)["released"] == ["kv_cache"]  # which a block that was left open would prevent


def test_at_every_call_of_a_shutdown(make_engine):
    for step in itertools.count():
        engine = make_engine(OLD, max_running_requests=4, chunked_prefill_size=32, disable_cuda_graph=True)
        reached, _kept = interrupt(engine.shutdown, step)
        with suppress(StateError):
            assert_computes(engine, OLD)
        engine.shutdown()
        assert not any(thread.is_alive() for thread in engine._backend.loop._threads)
        if not reached:
            break
    assert step > 10
