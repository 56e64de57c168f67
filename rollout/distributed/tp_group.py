"""The ranks' collectives, on a process group of the engine's own: torch.distributed's tables never hear of it."""

from __future__ import annotations

from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from weight_sync.deadline import spawn
from weight_sync.transport import nccl

_CLOSE_SECONDS = 10


class TPGroup:
    """On a GPU, each call goes onto the current stream without waiting, and can go into a graph."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device, host: str, seconds: float) -> None:
        """The other ranks reach this one at `host`. Returns when all have joined."""
        self.rank = rank
        self.size = size
        self.device = device
        self.seconds = seconds
        self._backend: Any
        if device.type == "cuda":
            self._backend = nccl.create_backend(store, "rollout_tp", rank, size, timedelta(seconds=seconds))
            nccl.connect(self._backend, device)
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=host)], timedelta(seconds=seconds)
            self._backend = gloo(store, rank, size, options)
        # NCCL connects at the first call of each kind, and a peer that dies then can be waited for in vain.
        probe = torch.zeros(size + 1, 1, device=device)
        self.all_reduce(probe)
        self.broadcast(probe)
        self.gather(probe[0], probe[1:])
        self.scatter(probe[0], probe[1:])
        self.synchronize()

    def all_reduce(self, tensor: Tensor) -> None:
        self._run("allreduce", dist.AllreduceOptions(), [tensor])

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        self._run("broadcast", dist.BroadcastOptions(), [tensor])

    def gather(self, local: Tensor, buffers: Tensor) -> None:
        """Rank 0 gets each rank's `local` in `buffers` [ranks, ...], which the others do not read."""
        self._run("gather", dist.GatherOptions(), [] if self.rank else [list(buffers)], [local])

    def scatter(self, local: Tensor, buffers: Tensor) -> None:
        """The reverse."""
        self._run("scatter", dist.ScatterOptions(), [local], [] if self.rank else [list(buffers)])

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        """From any thread. Kernels that wait for a peer give up."""
        backends, self._backend = [self._backend], None
        if backends[0] is not None:
            futures.wait([spawn(self._free, backends)], _CLOSE_SECONDS)

    def _free(self, backends: list[Any]) -> None:
        """Its sockets and threads go with the last reference, and dropping that can wait for a peer."""
        backend = backends.pop()
        if self.device.type == "cuda":  # it returns only once the graphs have gone
            nccl.abort(backend)

    def _run(self, name: str, options: Any, *tensors: Any) -> None:
        options.asyncOp, options.timeout = False, timedelta(seconds=self.seconds)
        if name != "allreduce":
            options.rootRank = 0
        if self.device.type == "cpu":  # in no variable, where an error's traceback would keep the group's sockets open
            getattr(self._backend, name)(*tensors, options).wait()
        else:
            getattr(self._backend, name)(*tensors, options)
