"""The receiver's end of a link to a sender in another process. It knows no engine and no HTTP."""

from collections.abc import Sequence
from typing import Protocol

import torch

from weight_sync import staging
from weight_sync.broadcast import Group
from weight_sync.manifest import Bucket, Manifest


class Inbox(Protocol):
    def fetch(self, slot: int, size: int) -> torch.Tensor:
        """uint8: the bucket that the sender has just announced."""

    def close(self) -> None: ...


class HandleInbox:
    """The sender's two staging buffers."""

    def __init__(self, kind: str, handle: str, size: int, device: torch.device) -> None:
        self._slots = list(staging.open_exported(kind, handle, size, device).chunk(2))

    def fetch(self, slot: int, size: int) -> torch.Tensor:
        if not (slots := self._slots):
            raise ConnectionError("the sender's staging buffers have been closed")
        return slots[slot]

    def close(self) -> None:
        self._slots = []  # a bucket that is being copied keeps its memory until it is done


class BroadcastInbox:
    def __init__(self, group: Group) -> None:
        self._group = group

    def fetch(self, slot: int, size: int) -> torch.Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device=self._group.device)
        self._group.broadcast([buffer])
        return buffer

    def close(self) -> None:
        self._group.close()


def receive(inbox: Inbox, slot: int, names: Sequence[str], manifest: Manifest, dtype: torch.dtype) -> Bucket:
    if unknown := set(names) - manifest.shapes.keys():
        raise ValueError(f"{min(unknown):.200} is not in the update's manifest")
    if len(set(names)) < len(names):
        raise ValueError("the bucket names a tensor twice")
    shapes = [manifest.shapes[name] for name in names]
    buffer = inbox.fetch(slot, sum(staging.padded_size(shape, dtype) for shape in shapes))
    return list(zip(names, staging.views(buffer, shapes, dtype), strict=True))
