"""The server's NCCL_CUMEM_ENABLE, which must be that of a trainer on its machine: see `weight_sync.transport.cumem`."""

import os

from weight_sync.transport import cumem


class CuMem:
    def __init__(self, free: bool) -> None:
        """It is `free` if the user has not set it, and NCCL has not read it."""
        self._free = free

    @property
    def enabled(self) -> bool | None:
        """None while it can still follow a sender."""
        return None if self._free else cumem.is_enabled()

    def settle(self, senders: bool | None = None) -> None:
        """Call it before any NCCL group is made, with the sender's setting if that is known."""
        if self._free and senders:
            os.environ.pop(cumem.VARIABLE, None)  # not 1, which NCCL would obey even on a driver that cannot
        elif self._free and senders is not None:
            os.environ[cumem.VARIABLE] = "0"
        self._free = False
