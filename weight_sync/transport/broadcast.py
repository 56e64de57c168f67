"""A process group for weights alone, with the sender as rank 0. torch.distributed's own tables never hear of it."""

import socket
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from weight_sync.deadline import finish, spawn
from weight_sync.transport import gloo, nccl

_CLOSE_SECONDS, _KNOCK_SECONDS, _POLL_SECONDS = 10, 5, 0.05


def host_store(addresses: Sequence[str], seconds: float) -> TCPStore:
    """The sender's end of the rendezvous, for receivers that reach this machine at those addresses.

    Made by hand: under torchrun, torch's tcp:// rendezvous would expect the agent to host it.
    """
    family = socket.AF_INET6 if any(":" in address for address in addresses) else socket.AF_INET
    one = len(set(addresses)) == 1
    listener = socket.create_server(
        (addresses[0] if one else "", 0), family=family, dualstack_ipv6=not one and family == socket.AF_INET6
    )
    port = listener.getsockname()[1]
    return TCPStore(
        addresses[0],
        port,
        None,
        True,
        timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Group:
    """After any failure it is closed, because the ranks no longer agree on which broadcast comes next."""

    def __init__(self, backend: str, device: torch.device, seconds: float) -> None:
        if backend not in ("nccl", "gloo"):
            raise ValueError(f"backend must be 'nccl' or 'gloo', not {backend!r:.40}")
        if backend == "nccl" and device.type != "cuda":
            raise ValueError("NCCL needs a GPU at both ends; use the backend 'gloo'")
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._seconds, self._timeout = seconds, timedelta(seconds=seconds)
        self._backend: Any = None
        self._rank = 0
        self._closed = False
        self._waiting: set[SimpleQueue[object]] = set()  # of the calls in progress
        self._connecting: futures.Future[None] | None = None  # of a receiver by NCCL
        self._first_broadcast = float("inf")  # when it was asked for
        # A wait for NCCL holds up the stream that waits. On the default one, a slow peer would stall all else.
        self._stream = torch.cuda.Stream(device) if backend == "nccl" else None

    def recv_buffer(self, size: int) -> torch.Tensor:
        """uint8 [size] to receive into. It reads as NaN, because a broadcast that is too short is no error."""
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)

    def join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        self._attempt(f"joining the weight update group {name!r}", lambda: self._join(store, name, rank, size))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """From rank 0, one by one. They must be ready, and have been sent or filled when this returns."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the allocator may have reused memory
        self._attempt("the broadcast of weights", lambda: self._broadcast(tensors))

    def receive(self, size: int) -> torch.Tensor:
        """The next broadcast, as uint8 [size]."""
        buffer = self.recv_buffer(size)
        self.broadcast([buffer])
        return buffer

    def close(self) -> None:
        """From any thread. What is waiting raises."""
        self._closed = True
        for woken in list(self._waiting):
            woken.put(None)
        backends, self._backend = [self._backend], None
        if backends[0] is not None:
            # Freeing a group can wait for a peer. But a thread that is still at it at exit aborts the process.
            with suppress(TimeoutError, RuntimeError):
                finish([spawn(self._free, backends)], _CLOSE_SECONDS, "closing the group")

    def _free(self, backends: list[Any]) -> None:
        backend = backends.pop()  # so that it is this thread that drops it
        if self.device.type == "cuda":
            nccl.abort(backend)
        elif isinstance(backend, gloo.Relay):
            backend.abort()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the group was closed; create it again")

    def _attempt(self, what: str, work: Callable[[], None]) -> None:
        woken: SimpleQueue[object] = SimpleQueue()  # not a shared future, whose lock an interrupt could leave held
        try:
            self._waiting.add(woken)
            self._check_open()
            attempt = spawn(work)
            attempt.add_done_callback(lambda _: woken.put(None))
            with suppress(Empty):
                woken.get(timeout=self._seconds)
            self._check_open()  # first, because a broadcast that is aborted can seem to have finished
            if not attempt.done():
                raise TimeoutError(f"{what} did not finish within {self._seconds:g} s")
            attempt.result()
        except BaseException as error:
            # The peer learns of a failure when the backend has gone, which the frames of an error would keep.
            traceback.clear_frames(error.__traceback__)
            self.close()
            if isinstance(error, RuntimeError):
                reason = str(error).partition("\n")[0]
                raise ConnectionError(f"{what} failed: {reason}") from None
            raise
        finally:
            self._waiting.discard(woken)

    def _join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        self._rank = rank
        if isinstance(store, tuple):
            self._await_listener(store)
            if self.device.type == "cpu" and gloo.passes_on(rank, size):
                relay = gloo.Relay(store, name, rank, size, self._seconds)
                self._keep(relay)
                relay.await_join()
                return
            store = TCPStore(store[0], store[1], size, False, self._timeout)
            self._check_open()
        store = gloo.group_store(store, name, self.device.type)
        if self.device.type == "cpu":
            self._keep(dist.ProcessGroupGloo(store, rank, size, self._timeout))
            return
        self._keep(nccl.create_backend(store, name, rank, size, self._timeout))
        if rank:
            self._connecting = spawn(self._connect_with_sender, store, name)
        else:
            self._connect()

    def _keep(self, backend: Any) -> None:
        self._backend = backend
        if self._closed:
            self.close()

    def _connect_with_sender(self, store: Store, name: str) -> None:
        """By its release of torch, a sender connects before it takes our answer to its call, or after."""
        while not nccl.adopt_unique_id(store, name) and time.monotonic() < self._first_broadcast + _KNOCK_SECONDS:
            time.sleep(_POLL_SECONDS)
            self._check_open()
        self._connect()

    def _connect(self) -> None:
        backend = self._backend
        self._check_open()
        nccl.connect(backend, self.device)
        nccl.make_revocable(backend)

    def _await_listener(self, address: tuple[str, int]) -> None:
        """torch's own retries cannot be stopped, and would join the group of the next trainer on that port."""
        while True:
            with suppress(OSError), socket.create_connection(address, _KNOCK_SECONDS):
                return
            time.sleep(_POLL_SECONDS)
            self._check_open()

    def _broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._connecting is not None:
            self._first_broadcast = min(self._first_broadcast, time.monotonic())
            self._connecting.result()
        backend, options = self._backend, dist.BroadcastOptions()
        self._check_open()
        options.rootRank, options.timeout = 0, self._timeout
        if isinstance(backend, gloo.Relay):
            backend.receive(tensors)
        elif self._stream is None and self._rank:
            gloo.receive_at_leaf(
                tensors, lambda recv_buffer: backend.broadcast([recv_buffer], options).wait(self._timeout)
            )
        else:
            if self._stream is not None:  # both for this thread alone
                torch.cuda.set_device(self.device)
                torch.cuda.set_stream(self._stream)
            for work in [backend.broadcast([tensor], options) for tensor in tensors]:
                work.wait(self._timeout)
            if self._stream is not None:
                self._stream.synchronize()
