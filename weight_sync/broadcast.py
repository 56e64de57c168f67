"""A process group for weights alone, with the sender as rank 0. torch.distributed's own tables never hear of it."""

import os
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from weight_sync.deadline import spawn

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_CLOSE_SECONDS, _KNOCK_SECONDS = 10, 5
_environment = threading.Lock()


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
        addresses[0], port, None, True, timedelta(seconds=seconds), wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )  # fmt: skip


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
        self._closed: futures.Future[None] = futures.Future()
        # A wait for NCCL holds up the stream that waits. On the default one, a slow peer would stall all else.
        self._stream = torch.cuda.Stream(device) if backend == "nccl" else None

    def room(self, size: int) -> torch.Tensor:
        """uint8 [size] to receive into. It reads as NaN, because a broadcast that is too short is no error."""
        return torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)

    def join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        self._attempt(f"joining the weight update group {name!r}", lambda: self._join(store, name, rank, size))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """From rank 0, one by one. They must be ready, and have been sent or filled when this returns."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the allocator may have reused memory
        self._attempt("the broadcast of weights", lambda: self._broadcast(tensors))

    def close(self) -> None:
        """From any thread. What is waiting raises."""
        with suppress(futures.InvalidStateError):
            self._closed.set_result(None)
        backends, self._backend = [self._backend], None
        if backends[0] is not None:
            # Freeing a group can wait for a peer. But a thread that is still at it at exit aborts the process.
            futures.wait([spawn(self._free, backends)], _CLOSE_SECONDS)

    def _free(self, backends: list[Any]) -> None:
        backend = backends.pop()  # so that it is this thread that drops it
        if self.device.type == "cuda":
            backend.abort()

    def _check_open(self) -> None:
        if self._closed.done():
            raise RuntimeError("the group was closed; create it again")

    def _attempt(self, what: str, work: Callable[[], None]) -> None:
        try:
            self._check_open()
            attempt = spawn(work)
            done, _ = futures.wait([attempt, self._closed], self._seconds, futures.FIRST_COMPLETED)
            self._check_open()  # first, because a broadcast that is aborted can seem to have finished
            if not done:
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

    def _join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        if isinstance(store, tuple):
            self._await_listener(store)
            store = TCPStore(store[0], store[1], size, False, self._timeout)
            self._check_open()
        # The prefixes under which SGLang's clients meet: their own, and two from torch's `_new_process_group_helper`.
        for prefix in (name, f"{name}/", f"{self.device.type}/"):
            store = PrefixStore(prefix, store)
        if self.device.type == "cpu":
            self._backend = dist.ProcessGroupGloo(store, rank, size, self._timeout)
        else:
            # NCCL connects at the first broadcast. It must: SGLang's clients would not answer before.
            self._backend = nccl_without_watchdog(store, rank, size, self._timeout)
        if self._closed.done():
            self.close()

    def _await_listener(self, address: tuple[str, int]) -> None:
        """torch's own retries cannot be stopped, and would join the group of the next trainer on that port."""
        while True:
            with suppress(OSError), socket.create_connection(address, _KNOCK_SECONDS):
                return
            futures.wait([self._closed], 0.05)
            self._check_open()

    def _broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        backend, options = self._backend, dist.BroadcastOptions()
        self._check_open()
        options.rootRank, options.timeout = 0, self._timeout
        if self._stream is not None:  # both for this thread alone
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(self._stream)
        for work in [backend.broadcast([tensor], options) for tensor in tensors]:
            work.wait(self._timeout)
        if self._stream is not None:
            self._stream.synchronize()


def nccl_without_watchdog(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """The watchdog ends the process when a peer dies. Only a variable, read as the group is made, turns it off."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    with _environment:
        before = os.environ.get(_BLOCKING_WAIT)
        os.environ[_BLOCKING_WAIT] = "1"
        try:
            return dist.ProcessGroupNCCL(store, rank, size, options)
        finally:
            del os.environ[_BLOCKING_WAIT]
            if before is not None:
                os.environ[_BLOCKING_WAIT] = before
