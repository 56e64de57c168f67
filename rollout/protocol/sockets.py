"""The sockets of both ends."""

from __future__ import annotations

import socket

from rollout.common import checks

BACKLOG = 65535  # RL clients open thousands of connections at once; the kernel has its own cap
# A peer whose machine has gone sends no goodbye. These notice it after about two minutes of silence.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


def listen(host: str, port: int) -> socket.socket:
    """Takes the port at once, so that a clash shows before the model loads and no other server can slip in."""
    checks.string("host", host)
    checks.integer("port", port, 0, 65535)
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    tune(listener)
    return listener


def tune(sock: socket.socket) -> None:
    """The connections that a listener accepts inherit its options."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
