"""The receiver's end of a link to a sender in another process. It knows no engine and no HTTP."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from weight_sync.manifest import Bucket, Manifest
from weight_sync.transport import control_socket, staging
from weight_sync.transport.staging import BucketMeta


class BucketReceiver(Protocol):
    """An `IpcBucketReceiver`, or a `BroadcastGroup`."""

    def fetch(self, meta: BucketMeta, slot: int) -> Bucket:
        """The bucket that the sender has just announced."""

    def close(self) -> None: ...


class IpcBucketReceiver:
    """The sender's two staging buffers."""

    def __init__(self, kind: str, handle: str, size: int, device: torch.device, socket_name: str | None) -> None:
        self._slots = [*map(staging.Slot, staging.open_exported(kind, handle, size, device).chunk(2))]
        self.control = None if socket_name is None else control_socket.connect(socket_name)

    def fetch(self, meta: BucketMeta, slot: int) -> Bucket:
        slots = self._slots
        if not slots:
            raise ConnectionError("the sender's staging buffers have been closed")
        return list(zip(meta.names, slots[slot].views(meta.forms), strict=True))

    def answer(self, load: Callable[[int, list[str]], None], seconds: float) -> None:
        """Load each bucket that the control socket announces, until it says that there are no more."""
        if self.control is None:
            raise ValueError("this link has no control socket")
        try:
            while (message := self.control.receive(seconds)) is not None:
                match message:
                    case [0 | 1 as slot, [*names]] if all(isinstance(name, str) for name in names):
                        load(slot, names)
                    case _:
                        raise ValueError("a bucket is announced as [slot, names]")
                self.control.send(True, seconds)
        except BaseException:
            self.control.close()
            raise

    def close(self) -> None:
        self._slots = []  # a bucket that is being copied keeps its memory until it is done
        if self.control is not None:
            self.control.close()


def receive(
    receiver: BucketReceiver, slot: int, names: Sequence[str], manifest: Manifest, dtypes: staging.Dtypes
) -> Bucket:
    unknown = set(names) - manifest.shapes.keys()
    if unknown:
        raise ValueError(f"{min(unknown):.200} is not in the update's manifest")
    if len(set(names)) < len(names):
        raise ValueError("the bucket names a tensor twice")
    forms = tuple(dtypes.form(name, manifest.shapes[name]) for name in names)
    return receiver.fetch(BucketMeta(tuple(names), forms), slot)
