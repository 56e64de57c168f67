"""NCCL_CUMEM_ENABLE, which says how NCCL shares buffers on one machine.

NCCL does not negotiate it: each rank opens its peer's buffers in its own way, so ranks on one machine must agree. A
process reads it once, for its first communicator.
"""

import logging
import os
from collections.abc import Sequence
from typing import Protocol

from weight_sync.transport.staging import machine_name

logger = logging.getLogger("rollout")

VARIABLE = "NCCL_CUMEM_ENABLE"


class Peer(Protocol):
    @property
    def machine(self) -> str: ...

    @property
    def cumem(self) -> bool | None:
        """None while it can still follow its sender."""


def is_enabled() -> bool:
    """In this process. It is NCCL's default wherever the driver allows it."""
    return os.environ.get(VARIABLE, "").strip() != "0"


def can_connect(server: Peer, servers: Sequence[Peer]) -> bool:
    """Whether the server agrees with the other ranks on its machine, in a group of this process and `servers`."""
    own = is_enabled()
    if server.cumem in (None, own):
        return True
    neighbours = [other for other in servers if other.machine == server.machine]
    if server.machine != machine_name() and all(other.cumem == server.cumem for other in neighbours):
        return True
    logger.warning(
        "Weights go to a server by gloo, which is slower than NCCL: start it with NCCL_CUMEM_ENABLE=%d, as here", own
    )
    return False
