"""Both ends of a broadcast to engines whose messages someone else carries. It knows no engine and no Ray."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import torch

from weight_sync.deadline import spawn
from weight_sync.manifest import Bucket
from weight_sync.transport import staging
from weight_sync.transport.broadcast import BroadcastGroup, host_store
from weight_sync.transport.staging import BucketMeta


class ReceiverInfo(NamedTuple):
    """What a sender has to know of an engine."""

    gpu: str | None
    dtypes: staging.Dtypes


class Invitation(NamedTuple):
    """A place in a sender's group."""

    name: str
    backend: str
    store: tuple[str, int]
    rank: int
    size: int
    seconds: float


class Broadcaster:
    """The sender's end. `invitations` has one for each receiver, or None if it must get its bytes another way."""

    def __init__(
        self, receiver_infos: Sequence[ReceiverInfo], device: torch.device, address: str, seconds: float
    ) -> None:
        backend, ranks = assign_ranks(staging.gpu_name(device), [receiver_info.gpu for receiver_info in receiver_infos])
        self.name = uuid.uuid4().hex
        self._size = 1 + sum(rank is not None for rank in ranks)
        self._group = BroadcastGroup(backend, device, seconds)
        self._store = host_store([address], seconds)
        self._dtypes, store = receiver_infos[0].dtypes, (address, self._store.port)
        self.invitations = [
            None if rank is None else Invitation(self.name, backend, store, rank, self._size, seconds) for rank in ranks
        ]

    def join(self) -> futures.Future[None]:
        """Done when all who were invited have joined."""
        return spawn(self._group.join, self._store, self.name, 0, self._size)

    def pack(self, bucket: Bucket, shapes: staging.Shapes) -> Iterator[tuple[BucketMeta, torch.Tensor]]:
        """The bucket in the engines' dtypes, in new buffers whose size suits a model of these shapes."""
        for run in staging.split_into_buckets(self._dtypes.sizes(bucket), staging.bucket_size(shapes, self._dtypes)):
            yield self._pack(bucket[run])

    def send(self, buffer: torch.Tensor) -> futures.Future[None]:
        if buffer.is_cuda:  # the thread that sends does not know the stream that packed
            torch.cuda.current_stream(buffer.device).synchronize()
        return spawn(self._group.broadcast, [buffer] if self._size > 1 else [])

    def close(self) -> None:
        self._group.close()

    def _pack(self, bucket: Bucket) -> tuple[BucketMeta, torch.Tensor]:
        names, tensors = zip(*bucket, strict=True)
        meta = BucketMeta(names, tuple(self._dtypes.form(name, tensor.shape) for name, tensor in bucket))
        buffer = torch.empty(meta.size, dtype=torch.uint8, device=self._group.device)
        staging.copy_all(staging.views(buffer, meta.forms), tensors)
        return meta, buffer


class Listener:
    """An engine's end, made from its `stats()`. It is in one sender's group at a time, or in none."""

    def __init__(self, stats: Mapping[str, Any]) -> None:
        self._device = torch.device(stats["device"])
        self._group: BroadcastGroup | None = None
        dtypes = staging.Dtypes.of(stats)
        self.receiver_info = ReceiverInfo(staging.gpu_name(self._device), dtypes)

    def join(self, invitation: Invitation | None) -> None:
        self.leave()
        if invitation is not None:
            self._group = group = BroadcastGroup(invitation.backend, self._device, invitation.seconds)
            group.join(invitation.store, invitation.name, invitation.rank, invitation.size)

    def receive(self, meta: BucketMeta) -> Bucket | None:
        """The next broadcast; None outside a group."""
        group = self._group
        return None if group is None else group.fetch(meta)

    def leave(self) -> None:
        """From any thread. What is waiting raises."""
        group, self._group = self._group, None
        if group is not None:
            group.close()


def assign_ranks(sender: str | None, gpus: Sequence[str | None]) -> tuple[str, list[int | None]]:
    """The backend, and a rank for each receiver. NCCL refuses two ranks on one GPU, so only the first there has one."""
    if sender is None or None in gpus:
        return "gloo", [*range(1, len(gpus) + 1)]
    seated = [*dict.fromkeys([sender, *gpus])]
    return "nccl", [None if gpu in (sender, *gpus[:index]) else seated.index(gpu) for index, gpu in enumerate(gpus)]
