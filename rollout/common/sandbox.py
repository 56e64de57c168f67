"""Tries a compilation in another process first, under caps on time, memory and stack.

Grammars and patterns come in requests, and their compilers are native code. A few hundred bytes can make one take
gigabytes or overflow its stack, which no exception reports. This module is also that process's program.
"""

from __future__ import annotations

import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import psutil

from rollout.common.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS

_IDLE_SECONDS = 2  # after which the process ends, so that nobody has to own it
_UNLIMITED_THREAD_STACK = 2 << 20  # what glibc gives a thread under `ulimit -s unlimited`
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from rollout.common.sandbox import serve; serve()"
_READY, _DONE = b"ready\n", b"done\n"

_idle: dict[int, list[subprocess.Popen[bytes]]] = {}  # by the process that has started them


def check_cost(what: str, function: Callable[..., object], *arguments: Any) -> None:
    """Raise ValueError if the call would pass a cap. Its own errors are left for the real call to raise."""
    order = json.dumps([function.__module__, function.__name__, arguments]).encode() + b"\n"
    idle = _idle.setdefault(os.getpid(), [])
    while True:
        try:
            process, fresh = idle.pop(), False
        except IndexError:
            process, fresh = _start(), True
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(order)
            process.stdin.flush()
        started = process.stdout.readline() == _READY
        if started and process.stdout.readline() == _DONE:
            idle.append(process)
            return
        with suppress(BrokenPipeError), process:  # which closes its pipes
            pass
        if started:
            raise ValueError(
                f"{what} is too complex: compiling it takes more than {MAX_COMPILE_SECONDS} s or "
                f"{MAX_COMPILE_BYTES >> 20} MiB, or nests too deeply"
            )
        if fresh and process.returncode:
            raise RuntimeError(f"the process that tries {what} has ended with status {process.returncode}")


def _start() -> subprocess.Popen[bytes]:
    path = json.dumps([os.path.realpath(entry) for entry in sys.path])  # so that it runs this copy of the package
    process = subprocess.Popen(
        [sys.executable, "-c", _START, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # Ctrl-C is the caller's
    )
    threading.Thread(target=process.wait, name="rollout-trial", daemon=True).start()
    return process


def serve() -> None:
    stack, most = resource.getrlimit(resource.RLIMIT_STACK)
    stack = _UNLIMITED_THREAD_STACK if stack == resource.RLIM_INFINITY else stack
    resource.setrlimit(resource.RLIMIT_STACK, (stack // 2, most))  # what passes here has room to spare there
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (order := sys.stdin.buffer.readline()):
        module, name, arguments = json.loads(order)
        function = getattr(import_module(module), name)
        os.write(1, _READY)
        _run_capped(function, arguments)
        os.write(1, _DONE)


def _run_capped(function: Callable[..., object], arguments: list[Any]) -> None:
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + MAX_COMPILE_BYTES
    if before[0] == resource.RLIM_INFINITY or cap < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)  # of CPU time; its signal ends the process
    with suppress(ValueError):
        function(*arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_AS, before)
