"""The receiver's end of a link to a sender in another process. It knows no engine and no HTTP."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from weight_sync import bell, staging
from weight_sync.broadcast import Group
from weight_sync.manifest import Bucket, Manifest

Forms = tuple[staging.Form, ...]


class Inbox(Protocol):
    def fetch(self, slot: int, forms: Forms) -> list[torch.Tensor]:
        """The bucket that the sender has just announced."""

    def close(self) -> None: ...


class HandleInbox:
    """The sender's two staging buffers."""

    def __init__(self, kind: str, handle: str, size: int, device: torch.device, bell_name: str | None) -> None:
        self._slots = [*map(staging.Slot, staging.open_exported(kind, handle, size, device).chunk(2))]
        self.bell = None if bell_name is None else bell.connect(bell_name)

    def fetch(self, slot: int, forms: Forms) -> list[torch.Tensor]:
        if not (slots := self._slots):
            raise ConnectionError("the sender's staging buffers have been closed")
        return slots[slot].views(forms)

    def answer(self, load: Callable[[int, list[str]], None], seconds: float) -> None:
        """Load each bucket that the bell announces, until it says that there are no more."""
        if self.bell is None:
            raise ValueError("this link has no bell")
        try:
            while (message := self.bell.receive(seconds)) is not None:
                match message:
                    case [0 | 1 as slot, [*names]] if all(isinstance(name, str) for name in names):
                        load(slot, names)
                    case _:
                        raise ValueError("a bucket is announced as [slot, names]")
                self.bell.send(True, seconds)
        except BaseException:
            self.bell.close()
            raise

    def close(self) -> None:
        self._slots = []  # a bucket that is being copied keeps its memory until it is done
        if self.bell is not None:
            self.bell.close()


class BroadcastInbox:
    def __init__(self, group: Group) -> None:
        self._group = group

    def fetch(self, slot: int, forms: Forms) -> list[torch.Tensor]:
        size = sum(staging.padded_size(*form) for form in forms)
        buffer = torch.empty(size, dtype=torch.uint8, device=self._group.device)
        self._group.broadcast([buffer])
        return staging.views(buffer, forms)

    def close(self) -> None:
        self._group.close()


def receive(inbox: Inbox, slot: int, names: Sequence[str], manifest: Manifest, dtypes: staging.Dtypes) -> Bucket:
    if unknown := set(names) - manifest.shapes.keys():
        raise ValueError(f"{min(unknown):.200} is not in the update's manifest")
    if len(set(names)) < len(names):
        raise ValueError("the bucket names a tensor twice")
    forms = tuple(dtypes.form(name, manifest.shapes[name]) for name in names)
    return list(zip(names, inbox.fetch(slot, forms), strict=True))
