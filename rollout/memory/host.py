"""Regions in host memory: one anonymous mapping, whose pages go back to the system on release."""

from __future__ import annotations

import mmap
import sys
import tempfile
from contextlib import suppress

import psutil
import torch

from rollout.memory.region import Region

# Without it Linux counts the addresses as memory, and refuses to fork. Python names the flag only from 3.13.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_WIPE_ON_FORK = 18  # Linux's advice, which Python does not name


class HostRegion(Region):
    granularity = mmap.PAGESIZE

    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device, name)
        self.capacity = psutil.virtual_memory().total // self.granularity * self.granularity
        self._mapping = mmap.mmap(-1, self.capacity, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        # A forked worker would keep the old contents of every page that is rewritten or released afterwards.
        with suppress(OSError):
            self._mapping.madvise(_WIPE_ON_FORK)
        self._bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def available(self, wanted: int = 0) -> int:
        return int(psutil.virtual_memory().available)

    def _map(self, offset: int, size: int) -> bool:
        # The system supplies each page when it is first touched.
        return size <= self.available()

    def _unmap(self, offset: int, size: int) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED, offset, size)

    def _copy_out(self, data: torch.Tensor) -> torch.Tensor:
        # A second copy in anonymous memory would free nothing. The system can reclaim the pages of a file.
        with tempfile.TemporaryFile() as file:
            file.write(data.numpy().data)
            file.flush()
            return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
