"""Picks the way to each server, and keeps the links from one push to the next."""

import logging
from collections.abc import Sequence

import torch

from weight_sync.transport import cumem, staging
from weight_sync.transport.links import BroadcastLink, IpcLink, Link
from weight_sync.transport.remote import Server

logger = logging.getLogger("rollout")

TRANSPORTS = ("auto", "direct", "ipc", "nccl")
_CPU = torch.device("cpu")


def handle_device(server: Server, device: torch.device) -> torch.device | None:
    """Where staging buffers would be that the server can open; None if there is no such place."""
    if server.gpu is not None and device.type == "cuda":
        return device if server.gpu == staging.gpu_name(device) else None
    return _CPU if server.machine == staging.machine_name() else None


class Links:
    def __init__(self, transport: str, seconds: float, address: str | None) -> None:
        self._transport = transport
        self._seconds = seconds
        self._address = address
        self._links: list[Link] = []
        self._made_for: object = None

    def to(self, servers: Sequence[Server], shapes: staging.Shapes, device: torch.device) -> list[Link]:
        """Links that can carry these tensors. They are made anew only if one is lost, or their purpose changes."""
        servers = sorted(servers, key=lambda server: server.id)  # an order that all senders share
        purpose = [server.id for server in servers], shapes, device
        if purpose != self._made_for or not all(link.is_open(servers) for link in self._links):
            self.close()
            groups: dict[tuple[torch.device, staging.Dtypes], list[Server]] = {}
            for server in servers:
                if not self._try_handles(server, shapes, device):
                    by_nccl = device.type == "cuda" and server.gpu and cumem.can_connect(server, servers)
                    groups.setdefault((device if by_nccl else _CPU, server.dtypes), []).append(server)
            for (place, _), members in groups.items():
                self._links.append(BroadcastLink(members, shapes, place, self._seconds, self._address))
            self._made_for = purpose
            for link in self._links:
                urls = ", ".join(server.channel.url for server in link.servers)
                logger.info("Weights go to %s by %s", urls, "handles" if isinstance(link, IpcLink) else "broadcast")
        return self._links

    def close(self) -> None:
        """If it is cut short, it can be repeated."""
        self._made_for = None
        for link in self._links:
            link.close()
        self._links = []

    def _try_handles(self, server: Server, shapes: staging.Shapes, device: torch.device) -> bool:
        place, url = handle_device(server, device), server.channel.url
        if self._transport == "ipc" and place is None:
            where = "another machine" if server.gpu is None or device.type != "cuda" else f"the GPU {server.gpu}"
            raise ValueError(f"transport 'ipc' cannot reach {url}, which is on {where}; use 'nccl' or 'auto'")
        if self._transport == "nccl" or place is None:
            return False
        try:
            self._links.append(IpcLink(server, shapes, place, self._seconds))
        except ConnectionError as error:
            # Containers often share no memory. NCCL refuses two ranks on one GPU, so there it must fail.
            if self._transport == "ipc" or place.type == "cuda":
                raise
            logger.warning("Weights go to %s by broadcast, because %s", url, error)
            return False
        return True
