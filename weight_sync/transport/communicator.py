"""One rank's end of a NCCL or gloo group of our own. torch.distributed's tables never hear of it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from weight_sync.deadline import finish, spawn
from weight_sync.transport import nccl

_CLOSE_SECONDS = 10


class Communicator:
    """Rank 0 is the root. On a GPU, a collective goes onto the current stream without waiting, and can be captured."""

    def __init__(
        self,
        store: Store,
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        seconds: float,
        host: str | None = None,
    ) -> None:
        """With gloo, it returns when all have joined, who reach this rank at `host`. NCCL needs `connect` too."""
        self.rank = rank
        self.size = size
        self.device = device
        self.seconds = seconds
        self._backend: Any
        gloo: Any = dist.ProcessGroupGloo
        if device.type == "cuda":
            self._backend = nccl.create_backend(store, name, rank, size, self._timeout)
        elif host is None:
            self._backend = gloo(store, rank, size, self._timeout)
        else:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=host)]
            options._timeout = self._timeout
            self._backend = gloo(store, rank, size, options)

    def connect(self, *, revocable: bool = False) -> None:
        """If `revocable`, one thread may close the group while another is in `broadcast_and_wait`."""
        backend = self._backend
        if self.device.type == "cuda":
            nccl.connect(backend, self.device)
            if revocable:
                nccl.make_revocable(backend)

    def all_reduce(self, tensor: Tensor) -> None:
        self._run("allreduce", dist.AllreduceOptions(), [tensor])

    def broadcast(self, tensor: Tensor) -> None:
        self._run("broadcast", dist.BroadcastOptions(), [tensor])

    def gather(self, local: Tensor, buffers: Tensor) -> None:
        """Rank 0 gets each rank's `local` in `buffers` [ranks, ...], which the others do not read."""
        self._run("gather", dist.GatherOptions(), [] if self.rank else [list(buffers)], [local])

    def scatter(self, local: Tensor, buffers: Tensor) -> None:
        """The reverse."""
        self._run("scatter", dist.ScatterOptions(), [local], [] if self.rank else [list(buffers)])

    def broadcast_and_wait(self, tensors: Sequence[Tensor]) -> None:
        """One by one. It gives up on a peer that has died, which would hold up a stream for ever."""
        backend, options = self._backend, dist.BroadcastOptions()
        options.rootRank = 0
        options.timeout = self._timeout
        for work in [backend.broadcast([tensor], options) for tensor in tensors]:
            work.wait(self._timeout)
        self.synchronize()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        """From any thread. Kernels that wait for a peer give up."""
        backends, self._backend = [self._backend], None
        if backends[0] is not None:
            # Freeing a group can wait for a peer. But a thread that is still at it at exit aborts the process.
            with suppress(TimeoutError, RuntimeError):
                finish([spawn(self._free, backends)], _CLOSE_SECONDS, "closing the group")

    @property
    def _timeout(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    def _free(self, backends: list[Any]) -> None:
        backend = backends.pop()  # its sockets and threads go with the last reference, which is then this thread's
        if self.device.type == "cuda":  # it returns only once the graphs have gone
            nccl.abort(backend)

    def _run(self, name: str, options: Any, *tensors: Any) -> None:
        options.asyncOp = False
        options.timeout = self._timeout
        if name != "allreduce":
            options.rootRank = 0
        if self.device.type == "cpu":  # in no variable, where an error's traceback would keep the group's sockets open
            getattr(self._backend, name)(*tensors, options).wait()
        else:
            getattr(self._backend, name)(*tensors, options)
