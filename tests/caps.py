"""Caps on memory and time, for what would otherwise take the test run down with it."""

import os
import resource
import signal
from contextlib import contextmanager

import psutil
import torch


def in_child(work, seconds=30):
    """The repr of what `work` returns or raises in a forked child, which has a cap on its time."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            torch.set_num_threads(1)  # as in a DataLoader's worker
            os.write(theirs, repr(work()).encode())
        except BaseException as error:
            os.write(theirs, repr(error).encode()[:1000])
        finally:
            os._exit(0)
    os.close(theirs)
    with os.fdopen(ours) as pipe:
        answer = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0, "the child hung or crashed"
    return answer


@contextmanager
def memory_cap(size):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
