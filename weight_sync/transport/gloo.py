"""Receiving by gloo, which ends the process when a message is longer than the buffer that waits for it.

A rank at the end of the broadcast's tree waits with a buffer that no message outgrows. A rank that passes the message
on cannot, since it would send that whole buffer. So it takes part through a child process, which may die.
"""

import json
import mmap
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from weight_sync.deadline import spawn
from weight_sync.transport.communicator import Communicator

_NO_RESERVE = 0x4000  # addresses that count as no memory. Python names the flag only from 3.13
_CANARY_BYTES = 64
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from weight_sync.transport.gloo import relay; relay(*json.loads(sys.argv[2]))"
)


def passes_on(rank: int, size: int) -> bool:
    """In gloo's binomial tree from rank 0."""
    return rank + (1 << rank.bit_length()) < size


def receive_at_leaf(tensors: Sequence[torch.Tensor], communicator: Communicator) -> None:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    mapping = mmap.mmap(-1, host_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    room = torch.frombuffer(mapping, dtype=torch.uint8)
    canary = torch.frombuffer(bytearray(secrets.token_bytes(_CANARY_BYTES)), dtype=torch.uint8)
    for tensor in tensors:
        own = _bytes_of(tensor)
        received, beyond = room[: len(own)], room[len(own) : len(own) + _CANARY_BYTES]
        received.copy_(own)  # what a message that is too short leaves
        beyond.copy_(canary)
        communicator.broadcast_and_wait([room])
        if not torch.equal(beyond, canary):
            raise ValueError(f"the sender has broadcast more than the {len(own)} bytes that it announced for a tensor")
        own.copy_(received)


class Relay:
    """A child process that holds this rank's place in the group."""

    def __init__(self, address: tuple[str, int], name: str, rank: int, size: int, seconds: float) -> None:
        ours, theirs = socket.socketpair()
        path = [os.path.realpath(entry) for entry in sys.path]  # so that it runs this copy of the package
        order = [theirs.fileno(), os.getpid(), address, name, rank, size, seconds]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(path), json.dumps(order)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                start_new_session=True,  # Ctrl-C is the owner's, who may catch it and go on
            )
        self._pipe = Connection(ours.detach())

    def await_join(self) -> None:
        self._read()

    def receive(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._pipe.send(tensor.nbytes)
            data = self._read()
            _bytes_of(tensor).numpy().data[:] = data

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _read(self) -> bytes:
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise RuntimeError("a rank has gone, or the sender has broadcast more than it announced") from None


def relay(pipe_fd: int, owner: int, address: Any, name: str, rank: int, size: int, seconds: float) -> None:
    """The child's program."""

    def follow_owner() -> None:
        while os.getppid() == owner:
            time.sleep(0.2)
        os._exit(1)

    spawn(follow_owner)
    pipe, timeout = Connection(pipe_fd), timedelta(seconds=seconds)
    try:
        store = group_store(TCPStore(address[0], address[1], size, False, timeout), name, "cpu")
        communicator = Communicator(store, name, rank, size, torch.device("cpu"), seconds)
        pipe.send_bytes(b"")
        while True:
            buffer = torch.full((pipe.recv(),), 0xFF, dtype=torch.uint8)
            communicator.broadcast_and_wait([buffer])
            pipe.send_bytes(buffer.numpy().data)
    finally:
        os._exit(1)


def group_store(store: Store, name: str, device_type: str) -> Store:
    """Under the prefixes at which SGLang's clients meet: their own, and two of `_new_process_group_helper`'s."""
    for prefix in (name, f"{name}/", f"{device_type}/"):
        store = PrefixStore(prefix, store)
    return store


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
