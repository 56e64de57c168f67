import logging
import threading

from support import tiny_model

from rollout.runner.runner import Runner


def test_a_slow_start_says_what_it_is_doing(make_engine, monkeypatch, caplog):
    warned, warm_up = threading.Event(), Runner.warm_up
    monkeypatch.setattr("rollout.core.loop._QUIET_START_SECONDS", 0.01)
    monkeypatch.setattr(Runner, "warm_up", lambda runner: (warned.wait(30), warm_up(runner)))
    monkeypatch.setattr(logging.getLogger("rollout"), "filters", [lambda _: warned.set() or True])
    engine = make_engine(tiny_model())
    assert f"Compiling kernels, with {engine.stats()['attention_backend']} attention" in caplog.text
