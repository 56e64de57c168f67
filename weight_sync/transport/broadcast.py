"""Both ends of a broadcast of weights, with the sender as rank 0. Every wait has a deadline, and can be broken off."""

import socket
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue

import torch
from torch._C._distributed_c10d import Store, TCPStore

from weight_sync.deadline import spawn
from weight_sync.manifest import Bucket
from weight_sync.transport import gloo, nccl
from weight_sync.transport.communicator import Communicator
from weight_sync.transport.staging import BucketMeta

_KNOCK_SECONDS, _POLL_SECONDS = 5, 0.05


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


class BroadcastGroup:
    """After any failure it is closed, because the ranks no longer agree on which broadcast comes next."""

    def __init__(self, backend: str, device: torch.device, seconds: float) -> None:
        if backend not in ("nccl", "gloo"):
            raise ValueError(f"backend must be 'nccl' or 'gloo', not {backend!r:.40}")
        if backend == "nccl" and device.type != "cuda":
            raise ValueError("NCCL needs a GPU at both ends; use the backend 'gloo'")
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._seconds = seconds
        self._peers: Communicator | gloo.Relay | None = None
        self._rank = 0
        self._closed = False
        self._waiting: set[SimpleQueue[object]] = set()  # of the calls in progress
        self._connecting: futures.Future[None] | None = None  # of a receiver by NCCL
        self._first_broadcast = float("inf")  # when it was asked for
        # A wait for NCCL holds up the stream that waits. On the default one, a slow peer would stall all else.
        self._stream = torch.cuda.Stream(device) if backend == "nccl" else None

    def join(self, store: Store | tuple[str, int], name: str, rank: int, size: int) -> None:
        self._attempt(f"joining the weight update group {name!r}", lambda: self._join(store, name, rank, size))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """From rank 0, one by one. They must be ready, and have been sent or filled when this returns."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))  # the allocator may have reused memory
        self._attempt("the broadcast of weights", lambda: self._broadcast(tensors))

    def receive(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """The next broadcasts, as uint8. They start out as NaN, because a broadcast that is too short is no error."""
        buffers = [torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device) for size in sizes]
        self.broadcast(buffers)
        return buffers

    def fetch(self, meta: BucketMeta, slot: int = 0) -> Bucket:
        """As a `BucketReceiver`, which needs no slot."""
        [buffer] = self.receive([meta.size])
        return meta.open(buffer)

    def close(self) -> None:
        """From any thread. What is waiting raises."""
        self._closed = True
        for woken in list(self._waiting):
            woken.put(None)
        peers, self._peers = self._peers, None
        if peers is not None:
            peers.close()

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
            store = TCPStore(store[0], store[1], size, False, timedelta(seconds=self._seconds))
            self._check_open()
        store = gloo.group_store(store, name, self.device.type)
        self._keep(Communicator(store, name, rank, size, self.device, self._seconds))
        if rank and self.device.type == "cuda":
            self._connecting = spawn(self._connect_with_sender, store, name)
        else:
            self._connect()

    def _keep(self, peers: Communicator | gloo.Relay) -> None:
        self._peers = peers
        if self._closed:
            self.close()

    def _connect_with_sender(self, store: Store, name: str) -> None:
        """By its release of torch, a sender connects before it takes our answer to its call, or after."""
        while not nccl.adopt_unique_id(store, name) and time.monotonic() < self._first_broadcast + _KNOCK_SECONDS:
            time.sleep(_POLL_SECONDS)
            self._check_open()
        self._connect()

    def _connect(self) -> None:
        peers = self._peers
        self._check_open()
        assert isinstance(peers, Communicator)
        peers.connect(revocable=True)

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
        peers = self._peers
        self._check_open()
        assert peers is not None
        if self._stream is not None:  # both for this thread alone
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(self._stream)
        if isinstance(peers, gloo.Relay):
            peers.receive(tensors)
        elif self._stream is None and self._rank:
            gloo.receive_at_leaf(tensors, peers)
        else:
            peers.broadcast_and_wait(tensors)
