"""The sender's end of a link to servers: staging buffers that they have opened, or a group that they have joined."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from weight_sync.deadline import finish, spawn
from weight_sync.manifest import Bucket, Manifest
from weight_sync.modes import outside_inference_mode
from weight_sync.receiver import MissingBaseError
from weight_sync.transport import control_socket, cumem, staging
from weight_sync.transport.broadcast import BroadcastGroup, host_store
from weight_sync.transport.remote import Lease, Server
from weight_sync.transport.senders import UPDATES, BucketSender, HttpBucketSender, SocketBucketSender

_LINKS, _GROUP = "/weight_sync/links", "weight_sync"


class Link(ABC):
    """A `Receiver` that stands for its servers, which have the same dtypes."""

    def __init__(self, servers: Sequence[Server], shapes: staging.Shapes, seconds: float) -> None:
        self.servers, self.seconds = servers, seconds
        self.dtypes = servers[0].dtypes
        self.size = staging.bucket_size(shapes, self.dtypes)
        self.leases: list[Lease] = []
        self._updates: list[Lease] = []  # of the latest push, which `close` ends even if an interrupt has skipped that
        self.weight_versions: list[int] = []  # as of the latest `open_update`

    @property
    def weight_version(self) -> int:
        return max(self.weight_versions)

    def is_open(self, servers: Sequence[Server]) -> bool:
        """By what they have said since it was made. A proxy may have cut its connections during a training step."""
        now = {server.id: server for server in servers}
        pairs = zip(self.servers, self.leases, strict=True)
        return all(now[server.id] is server or lease.name in now[server.id].links for server, lease in pairs)

    @abstractmethod
    def slots(self) -> Sequence[staging.Slot]:
        """Two buffers, uint8 [size]."""

    @abstractmethod
    def sender(self, updates: Sequence[Lease]) -> BucketSender:
        """For one push."""

    @contextmanager
    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> Iterator["_Update"]:
        body = {"manifest": manifest.to_json(), "in_flight": in_flight, "timeout": self.seconds}
        with ExitStack() as stack:
            leases = self._updates = []
            self.weight_versions = []
            for server in self.servers:  # in turn, because an open update is a lock
                leases.append(Lease(server.channel, self.seconds))
                stack.callback(leases[-1].close)
                opened = leases[-1].open(UPDATES, body)
                [first] = finish([opened], self.seconds, f"waiting for the samples of {server.channel.url}")
                if first["base_missing"]:
                    raise MissingBaseError
                self.weight_versions.append(first["version"])
            sender = self.sender(leases)
            update = _Update(self, sender, manifest)
            try:
                yield update
            finally:
                if sender.busy:  # a server that awaits a bucket could not leave its block
                    self.close()
            if update.committed:  # which has ended the blocks
                stack.pop_all()
                for lease in leases:
                    lease.drop()

    def close(self) -> None:
        for lease in (*self.leases, *self._updates):
            lease.close()


class IpcLink(Link):
    def __init__(self, server: Server, shapes: staging.Shapes, device: torch.device, seconds: float) -> None:
        super().__init__([server], shapes, seconds)
        self._control: control_socket.ControlSocket | None = None
        with staging.export(2 * self.size, device) as (memory, description), control_socket.offer() as (listener, name):
            self.leases = [Lease(server.channel, seconds)]
            try:
                opened = self.leases[0].open(_LINKS, {"link": {**description, "bell": name}})
                what = f"opening the staging buffers in {server.channel.url}"
                if finish([opened], seconds, what)[0]["bell"]:
                    self._control = control_socket.accept(listener)
            except BaseException:
                self.close()
                raise
        self._slots = [*map(staging.Slot, memory.chunk(2))]

    def slots(self) -> Sequence[staging.Slot]:
        return self._slots

    def sender(self, updates: Sequence[Lease]) -> BucketSender:
        if self._control is None:
            return HttpBucketSender(updates, self.leases, self.seconds)
        return SocketBucketSender(updates, self.leases, self.seconds, self._control)

    def close(self) -> None:
        if self._control is not None:
            self._control.close()
        super().close()
        self._slots = []


class BroadcastLink(Link):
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
        self._group = BroadcastGroup(backend, device, seconds)
        try:
            store = host_store(addresses, seconds)
        except OSError as error:
            raise ConnectionError(
                f"the servers know this machine as {addresses[0]}, where it cannot listen ({error}): pass "
                "WeightSync(..., address=) with an address of its own that they can reach"
            ) from None
        self.leases = [Lease(server.channel, seconds) for server in servers]
        link = {"kind": backend, "port": store.port, "size": size, "timeout": seconds, "cumem": cumem.is_enabled()}
        try:
            opened = [
                lease.open(_LINKS, {"link": {**link, "address": host, "rank": rank}})
                for rank, (lease, host) in enumerate(zip(self.leases, addresses, strict=True), 1)
            ]
            joining = spawn(self._group.join, store, _GROUP, 0, size)
            finish([joining, *opened], seconds, "forming the weight update group")
        except BaseException:
            self.close()
            raise

    def slots(self) -> Sequence[staging.Slot]:
        # From torch's allocator and for one push, so that the trainer has the memory in between.
        with outside_inference_mode():  # a later push may be outside it
            buffers = [torch.empty(self.size, dtype=torch.uint8, device=self._group.device) for _ in range(2)]
        return [staging.Slot(buffer) for buffer in buffers]

    def sender(self, updates: Sequence[Lease]) -> BucketSender:
        return HttpBucketSender(updates, self.leases, self.seconds, self._group)

    def close(self) -> None:
        self._group.close()
        super().close()


class _Update:
    """Packs one buffer, in the engine's dtype, while the servers load the other."""

    def __init__(self, link: Link, sender: BucketSender, manifest: Manifest) -> None:
        self._link = link
        self._sender = sender
        self._slots = link.slots()
        self._shapes = manifest.shapes
        self._slot = self._used = 0
        self._names: list[str] = []
        self.committed = False

    def write(self, bucket: Bucket) -> None:
        for name, tensor in bucket:
            if tensor.shape != self._shapes.get(name):  # the servers would read the bytes by the manifest's shape
                raise ValueError(f"{name} is not in the update's manifest with the shape {tuple(tensor.shape)}")
        sizes = self._link.dtypes.sizes(bucket)
        for index, run in enumerate(staging.split_into_buckets(sizes, self._link.size, self._used)):
            if index:
                self._send()
            self._pack(bucket[run], self._used + sum(sizes[run]))

    def commit(self, version: int | str | None = None) -> int:
        self._send()
        number = self._sender.commit(version)
        self.committed = True
        return number

    def _pack(self, bucket: Bucket, end: int) -> None:
        if bucket:
            self._sender.settle(self._slot)
            names, tensors = zip(*bucket, strict=True)
            forms = tuple(self._link.dtypes.form(name, tensor.shape) for name, tensor in bucket)
            staging.copy_all(self._slots[self._slot].views(forms, self._used), tensors)
            self._names += names
            self._used = end

    def _send(self) -> None:
        if not self._names:
            return
        buffer = self._slots[self._slot].buffer
        if buffer.is_cuda:
            torch.cuda.current_stream(buffer.device).synchronize()
        self._sender.send(self._slot, self._names, buffer[: self._used])
        self._slot, self._used, self._names = 1 - self._slot, 0, []
