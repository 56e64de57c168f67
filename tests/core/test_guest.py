"""The engine is a guest in the trainer's process: it changes nothing there, and leaves nothing behind."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import warnings
import weakref

import numpy as np
import psutil
import pytest
import torch
from harness import PATIENCE, PROMPT, A, B, assert_serves
from support import tiny_model

from rollout import RolloutEngine, StateError
from weight_sync import WeightSync


def host_state():
    return {
        "python random": random.getstate(),
        "numpy random": pickle.dumps(np.random.get_state()),
        "torch random": [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())],
        "environment": dict(os.environ),
        "handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "hooks": (sys.excepthook, threading.excepthook, sys.getswitchinterval(), gc.isenabled()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.get_float32_matmul_precision()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "stream": torch.cuda.is_available() and torch.cuda.current_stream(),
        "process group": torch.distributed.is_initialized(),
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
    }


def loop_threads():
    return {thread for thread in threading.enumerate() if thread.name == "rollout-loop"}


@pytest.mark.parametrize("source", ["live", "folder", "dummy"])
def test_the_hosts_state_is_unchanged(make_engine, tmp_path, source):
    A.save_pretrained(tmp_path)
    before = host_state()
    engine = make_engine(A if source == "live" else tmp_path, load_format="dummy" if source == "dummy" else "auto")
    WeightSync(B, engine).push()
    with engine.awake():
        assert_serves(engine, B)
        engine.rollout([PROMPT], n=2, max_new_tokens=4, top_p=0.9)
        assert host_state() == before
    engine.shutdown()
    assert host_state() == before


def test_the_trainers_model_is_neither_changed_nor_kept(make_engine):
    model = tiny_model().train()
    config, engine = model.config.to_dict(), make_engine(model)
    assert model.training
    assert model.config.to_dict() == config
    assert all(parameter.requires_grad and not parameter.is_inference() for parameter in model.parameters())
    parameter = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert parameter() is None
    assert_serves(engine, A)


def test_an_unreferenced_engine_ends_its_thread_and_frees_its_memory():
    before = loop_threads()
    engine = RolloutEngine(A, device="cpu", max_running_requests=4)
    [thread], weights = loop_threads() - before, engine._backend.parts.copies[0]
    batch = engine.rollout([PROMPT], max_new_tokens=2)
    del engine
    assert not thread.is_alive()
    assert weights.mapped == 0
    assert batch.finish_reasons == ["length"]  # results may outlive it


def test_engines_that_come_and_go_leave_no_threads_or_descriptors():
    def cycle():
        with RolloutEngine(A, device="cpu", max_running_requests=4) as engine:
            engine.rollout([PROMPT], max_new_tokens=2)
            engine.release_memory_occupation()
        return loop_threads(), psutil.Process().num_fds()

    threads, descriptors = cycle()
    for _ in range(3):
        now = cycle()
        assert now[0] <= threads
        assert now[1] <= descriptors


def test_a_forked_worker_is_refused_and_does_the_parent_no_harm(make_engine):
    engine = make_engine(A, device="cpu")
    assert_serves(engine, A)

    def work():
        with pytest.raises(StateError, match="forked"):
            engine.rollout([PROMPT])
        engine.shutdown()

    # As a DataLoader does.
    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        worker.start()
    worker.join(PATIENCE)
    assert worker.exitcode == 0
    assert_serves(engine, A)
