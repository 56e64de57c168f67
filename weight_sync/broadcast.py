"""A process group for weights alone, with the sender as rank 0. torch.distributed's own tables never hear of it."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from weight_sync.deadline import finish, spawn

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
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
        self._closed: Future[None] = Future()

    def join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        self._attempt(f"joining the weight update group {name!r}", lambda: self._join(store, name, rank, size))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """From rank 0, one by one. They must be ready, and have been sent or filled when this returns."""
        self._attempt("the broadcast of weights", lambda: self._broadcast(tensors))

    def close(self) -> None:
        backend, self._backend = self._backend, None
        with suppress(Exception):
            self._closed.set_exception(RuntimeError("the group was closed; create it again"))
        if backend is not None:
            # Freeing a group can wait for a peer.
            spawn(lambda: backend.abort() if self.device.type == "cuda" else None)

    def _attempt(self, what: str, work: Callable[[], None]) -> None:
        try:
            if self._closed.done():
                self._closed.result()
            finish([spawn(work)], self._seconds, what, unless=self._closed)
        except BaseException as error:
            self.close()
            if isinstance(error, RuntimeError):
                raise ConnectionError(f"{what} failed: {str(error).splitlines()[0]}") from None
            raise

    def _join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        if isinstance(store, tuple):
            store = TCPStore(store[0], store[1], size, False, self._timeout)
        # The prefixes under which SGLang's clients meet: their own, and two from torch's `_new_process_group_helper`.
        for prefix in (name, f"{name}/", f"{self.device.type}/"):
            store = PrefixStore(prefix, store)
        if self.device.type == "cpu":
            self._backend = dist.ProcessGroupGloo(store, rank, size, self._timeout)
        else:
            self._backend = _nccl_without_watchdog(store, rank, size, self._timeout)
        if self._closed.done():
            self.close()

    def _broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        backend, options = self._backend, dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # for this thread alone
        for work in [backend.broadcast([tensor], options) for tensor in tensors]:
            work.wait(self._timeout)
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _nccl_without_watchdog(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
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
