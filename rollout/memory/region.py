"""What a region does, on any device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from rollout.errors import OutOfMemoryError

_ALIGNMENT = 256
_LARGEST_PIECE = 1 << 30


def gib(size: int) -> str:
    return f"{size / (1 << 30):.2f} GiB" if size >= 1 << 27 else f"{size / (1 << 20):.2f} MiB"


class Region(ABC):
    """Tensors are laid out once with `take`; memory is then mapped behind them, from the start, and unmapped."""

    granularity: int
    capacity: int  # the device's whole memory
    _bytes: torch.Tensor  # uint8 [capacity]

    def __init__(self, device: torch.device, name: str) -> None:
        self.device = device
        self.name = name
        self.used = 0
        self.mapped = 0
        self._pieces: list[int] = []
        self._parked: torch.Tensor | None = None

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor at the next free address. Its contents are undefined after each `map`."""
        start = -(-self.used // _ALIGNMENT) * _ALIGNMENT
        end = start + math.prod(shape) * dtype.itemsize
        if end > self.capacity:
            raise OutOfMemoryError(f"{self.name}: more than the {gib(self.capacity)} that {self.device} has")
        self.used = end
        return self._bytes[start:end].view(dtype).view(tuple(shape))

    def map(self, size: int | None = None) -> None:
        """Put memory behind the first `size` bytes (by default all that was taken), or raise and change nothing."""
        end = -(-(self.used if size is None else size) // self.granularity) * self.granularity
        start = self.mapped
        while self.mapped < end:
            piece = min(end - self.mapped, _LARGEST_PIECE)
            if not self._map(self.mapped, piece):
                self.unmap(down_to=start)
                raise OutOfMemoryError(
                    f"{gib(end - start)} are needed for {self.name}, but {self.device} has {gib(self.available())} "
                    f"free of {gib(self.capacity)}. Free some memory and repeat the call"
                )
            self._pieces.append(piece)
            self.mapped += piece

    def unmap(self, down_to: int = 0) -> int:
        """Free the memory, which no running kernel may be using, and return its size."""
        before = self.mapped
        while self.mapped > down_to:
            piece = self._pieces.pop()
            self.mapped -= piece
            self._unmap(self.mapped, piece)
        return before - self.mapped

    def park(self) -> int:
        """Unmap, but keep the contents on the host for `restore`."""
        if self.mapped:
            self._parked = self._copy_out(self._bytes[: self.used])
        return self.unmap()

    @property
    def parked(self) -> bool:
        return self._parked is not None

    def discard(self) -> int:
        self._parked = None
        return self.unmap()

    def close(self) -> None:
        """Give up all memory, on the device and on the host."""
        self.discard()

    def restore(self) -> None:
        self.map()
        if self._parked is not None:
            self._bytes[: self.used].copy_(self._parked)
            self._parked = None

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous tensor of this region, or its copy on the host while the region is parked."""
        if self._parked is None:
            return tensor
        start = tensor.data_ptr() - self._bytes.data_ptr()
        return self._parked[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    @abstractmethod
    def available(self, wanted: int = 0) -> int:
        """Free bytes on the device. If they are fewer than `wanted`, caches are asked to give theirs back first."""

    @abstractmethod
    def _map(self, offset: int, size: int) -> bool:
        """False if the device is out of memory."""

    @abstractmethod
    def _unmap(self, offset: int, size: int) -> None: ...

    @abstractmethod
    def _copy_out(self, data: torch.Tensor) -> torch.Tensor: ...
