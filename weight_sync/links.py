"""The sender's end of a link to servers: staging buffers that they have opened, or a group that they have joined."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from weight_sync import staging
from weight_sync.broadcast import Group, host_store
from weight_sync.deadline import finish, spawn
from weight_sync.manifest import Bucket, Manifest, read_dtype
from weight_sync.receiver import MissingBaseError
from weight_sync.remote import Hold, Server

_LINKS, _UPDATES = "/weight_sync/links", "/weight_sync/updates"
_GROUP = "weight_sync"


class Link(ABC):
    """A `Receiver` that stands for its servers, which have one dtype."""

    in_flight: int  # buckets that may be on their way while the next is packed

    def __init__(self, servers: Sequence[Server], shapes: staging.Shapes, seconds: float) -> None:
        self.servers, self.seconds = servers, seconds
        self.dtype = read_dtype("the engine", servers[0].dtype)
        self.size = staging.bucket_size(shapes, self.dtype)
        self.holds: list[Hold] = []
        self.weight_versions: list[int] = []  # as of the latest `open_update`

    @property
    def weight_version(self) -> int:
        return max(self.weight_versions)

    def is_open(self, servers: Sequence[Server]) -> bool:
        """By what they have said since it was made. A proxy may have cut its connections during a training step."""
        now = {server.id: server for server in servers}
        pairs = zip(self.servers, self.holds, strict=True)
        return all(now[server.id] is server or hold.name in now[server.id].links for server, hold in pairs)

    @abstractmethod
    def slots(self) -> Sequence[Tensor]:
        """Two buffers, uint8 [size]."""

    def carry(self, bucket: Tensor) -> list[Future[Any]]:
        """Start whatever takes a packed bucket to the servers, besides telling them."""
        return []

    @contextmanager
    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> Iterator["_Update"]:
        body = {"manifest": manifest.to_json(), "in_flight": in_flight, "timeout": self.seconds}
        with ExitStack() as stack:
            holds, self.weight_versions = [], []
            for server in self.servers:  # in turn, because an open update is a lock
                holds.append(Hold(server.channel, _UPDATES, body, self.seconds))
                stack.callback(holds[-1].close)
                [first] = finish([holds[-1].opened], self.seconds, f"waiting for the samples of {server.channel.url}")
                if first["base_missing"]:
                    raise MissingBaseError
                self.weight_versions.append(first["version"])
            update = _Update(self, holds, manifest)
            try:
                yield update
            finally:
                if update.sending:  # a server that awaits a broadcast could not leave its block
                    self.close()
            if update.committed:  # which has ended the blocks
                stack.pop_all()
                for hold in holds:
                    hold.drop()

    def close(self) -> None:
        for hold in self.holds:
            hold.close()


class HandleLink(Link):
    in_flight = 2

    def __init__(self, server: Server, shapes: staging.Shapes, device: torch.device, seconds: float) -> None:
        super().__init__([server], shapes, seconds)
        with staging.export(2 * self.size, device) as (memory, description):
            self.holds = [Hold(server.channel, _LINKS, {"link": description}, seconds)]
            try:
                finish([self.holds[0].opened], seconds, f"opening the staging buffers in {server.channel.url}")
            except BaseException:
                self.close()
                raise
        self._slots = memory.chunk(2)

    def slots(self) -> Sequence[Tensor]:
        return self._slots

    def close(self) -> None:
        super().close()
        self._slots = ()


class BroadcastLink(Link):
    in_flight = 1  # two requests could overtake each other, and broadcasts cannot

    def __init__(
        self,
        servers: Sequence[Server],
        shapes: staging.Shapes,
        device: torch.device,
        seconds: float,
        address: str | None,
    ) -> None:
        super().__init__(servers, shapes, seconds)
        backend, size = "nccl" if device.type == "cuda" else "gloo", len(servers) + 1
        addresses = [address or server.sender_address for server in servers]
        self._group = Group(backend, device, seconds)
        try:
            store = host_store(addresses, seconds)
        except OSError as error:
            raise ConnectionError(
                f"the servers know this machine as {addresses[0]}, where it cannot listen ({error}): pass "
                "WeightSync(..., address=) with an address of its own that they can reach"
            ) from None
        for rank, (server, host) in enumerate(zip(servers, addresses, strict=True), 1):
            link = {
                "kind": backend,
                "address": host,
                "port": store.port,
                "rank": rank,
                "size": size,
                "timeout": seconds,
            }
            self.holds.append(Hold(server.channel, _LINKS, {"link": link}, seconds))
        try:
            joining = spawn(self._group.join, store, _GROUP, 0, size)
            finish([joining, *(hold.opened for hold in self.holds)], seconds, "forming the weight update group")
        except BaseException:
            self.close()
            raise

    def slots(self) -> Sequence[Tensor]:
        # From torch's allocator and for one push, so that the trainer has the memory in between.
        return [torch.empty(self.size, dtype=torch.uint8, device=self._group.device) for _ in range(2)]

    def carry(self, bucket: Tensor) -> list[Future[Any]]:
        return [spawn(self._group.broadcast, [bucket])]

    def close(self) -> None:
        self._group.close()
        super().close()


class _Update:
    """Packs one buffer, in the engine's dtype, while the servers load the other."""

    def __init__(self, link: Link, holds: Sequence[Hold], manifest: Manifest) -> None:
        self._link, self._holds, self._slots = link, holds, link.slots()
        self._shapes = manifest.shapes
        self._pending: list[list[Future[Any]]] = [[], []]  # for each buffer, what must finish before it is packed
        self._slot = self._used = 0
        self._names: list[str] = []
        self.committed = False

    @property
    def sending(self) -> bool:
        return any(self._pending)

    def write(self, bucket: Bucket) -> None:
        fitting: Bucket = []
        end = self._used
        for name, tensor in bucket:
            if tensor.shape != self._shapes.get(name):  # the servers would read the bytes by the manifest's shape
                raise ValueError(f"{name} is not in the update's manifest with the shape {tuple(tensor.shape)}")
            size = staging.padded_size(tensor.shape, self._link.dtype)
            if end + size > self._link.size:
                self._pack(fitting, end)
                self._send()
                fitting, end = [], 0
            fitting.append((name, tensor))
            end += size
        self._pack(fitting, end)

    def commit(self, version: int | str | None = None) -> int:
        self._send()
        self._settle(0)
        self._settle(1)
        calls = [self._post(hold, "commit", {"version": version}) for hold in self._holds]
        replies = finish(calls, self._link.seconds, "the commit")
        self.committed = True
        return int(replies[0]["version"])

    @torch.no_grad()
    def _pack(self, bucket: Bucket, end: int) -> None:
        if bucket:
            self._settle(self._slot)
            tensors = [tensor for _, tensor in bucket]
            places = staging.views(self._slots[self._slot], [t.shape for t in tensors], self._link.dtype, self._used)
            torch._foreach_copy_(places, tensors)
            self._names += [name for name, _ in bucket]
            self._used = end

    def _send(self) -> None:
        if not self._names:
            return
        link, slot, buffer = self._link, self._slot, self._slots[self._slot]
        if buffer.is_cuda:
            torch.cuda.current_stream(buffer.device).synchronize()
        if link.in_flight == 1:
            self._settle(1 - slot)
        self._pending[slot] = [
            self._post(update, "buckets", {"link": own.name, "slot": slot, "names": self._names})
            for update, own in zip(self._holds, link.holds, strict=True)
        ] + link.carry(buffer[: self._used])
        self._slot, self._used, self._names = 1 - slot, 0, []

    def _settle(self, slot: int) -> None:
        finish(self._pending[slot], self._link.seconds, "loading a bucket of weights")
        self._pending[slot] = []

    @staticmethod
    def _post(hold: Hold, action: str, body: dict[str, Any]) -> Future[Any]:
        return spawn(hold.channel.call, "POST", f"{_UPDATES}/{hold.name}/{action}", body)
