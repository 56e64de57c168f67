"""The progress bar: on a terminal, for long calls, on the first rank, and nowhere else."""

import fcntl
import os
import pty
import select
import struct
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import tiny_model

from rollout.core import waiting

MODEL = tiny_model()


@pytest.fixture
def terminal():
    """A pseudo-terminal: the file that writes to it, and a function that returns what has newly appeared."""
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))

    def read(seconds=0):
        return os.read(reader, 1 << 16).decode(errors="replace") if select.select([reader], [], [], seconds)[0] else ""

    with os.fdopen(writer, "w") as file:
        yield file, read
    os.close(reader)


def slow_rollout(engine):
    def slow(logits, rows):
        time.sleep(0.05)
        return logits

    assert len(engine.rollout([[1]], max_new_tokens=2, custom_logit_processor=slow)) == 1


def test_a_long_call_shows_its_progress_and_then_clears_the_line(make_engine, monkeypatch, terminal):
    engine, (file, read) = make_engine(MODEL), terminal
    monkeypatch.setattr(sys, "stderr", file)
    monkeypatch.setattr(waiting, "_BAR_AFTER_SECONDS", 0)

    def read_until(text):
        shown, deadline = "", time.monotonic() + 30
        while text not in shown:
            assert time.monotonic() < deadline, shown
            shown += read(1)

    engine.pause_generation("in_place")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.rollout, [[1], [2]], n=2, max_new_tokens=2, rid=["a", "b"])
        try:
            read_until("0/4")
            engine.abort_request("a")
            read_until("2/4")
        finally:
            engine.continue_generation()
        call.result()
    file.flush()
    read_until(" " * 60 + "\r")


@pytest.mark.parametrize(("after", "rank"), [(60, "0"), (0, "1")], ids=["a short call", "another rank"])
def test_a_terminal_stays_clean_for(make_engine, monkeypatch, terminal, after, rank):
    engine, (file, read) = make_engine(MODEL), terminal
    monkeypatch.setattr(sys, "stderr", file)
    monkeypatch.setattr(waiting, "_BAR_AFTER_SECONDS", after)
    monkeypatch.setenv("RANK", rank)
    slow_rollout(engine)
    print("end", end="", file=file, flush=True)
    assert read(30) == "end"


def test_nothing_is_written_without_a_terminal(make_engine, monkeypatch, capfd):
    engine = make_engine(MODEL)
    monkeypatch.setattr(waiting, "_BAR_AFTER_SECONDS", 0)
    capfd.readouterr()
    slow_rollout(engine)
    assert capfd.readouterr() == ("", "")


def test_stderr_may_be_a_logger_that_can_only_write(make_engine, monkeypatch):
    engine, written = make_engine(MODEL), []
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=written.append, flush=lambda: None))
    monkeypatch.setattr(waiting, "_BAR_AFTER_SECONDS", 0)
    slow_rollout(engine)
    assert not written
