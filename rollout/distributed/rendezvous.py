"""How the workers find rank 0, and each side proves that it knows the secret without sending it.

Rank 0 must prove it too, because the workers unpickle what it sends.
"""

from __future__ import annotations

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rollout.common.secret import HINT
from rollout.version import __version__

_NONCE_BYTES = _PROOF_BYTES = 32
_HELLO = struct.Struct(f"<{_NONCE_BYTES}s16sii")  # the worker's nonce, its release, its rank and the size
_KNOCK_SECONDS = 5
_WELCOME = b"\0"


class Invitation(NamedTuple):
    host: str
    port: int
    size: int
    secret: str
    seconds: float


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"rank 0 cannot listen on {host}, port {port}, for the other ranks: {error}") from None


def accept(listener: socket.socket, invitation: Invitation, check: Callable[[], None]) -> list[socket.socket]:
    """A connection to each rank from 1 on. `check` may raise to end the wait."""
    found: dict[int, socket.socket] = {}
    deadline = time.monotonic() + invitation.seconds
    listener.settimeout(0.1)
    try:
        while missing := [rank for rank in range(1, invitation.size) if rank not in found]:
            check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {missing[0]} did not join within {invitation.seconds:g} s")
            with suppress(TimeoutError):
                connection = listener.accept()[0]
                rank = _greet(connection, invitation, missing)
                if rank is None:
                    connection.close()
                else:
                    found[rank] = _tuned(connection, invitation.seconds)
    except BaseException:
        for connection in found.values():
            connection.close()
        raise
    return [found[rank] for rank in sorted(found)]


def _greet(connection: socket.socket, invitation: Invitation, missing: list[int]) -> int | None:
    """The caller's rank, or None if it is not one that we wait for."""
    connection.settimeout(_KNOCK_SECONDS)
    with suppress(OSError, struct.error):
        connection.sendall(nonce := secrets.token_bytes(_NONCE_BYTES))
        hello, proof = _read(connection, _HELLO.size), _read(connection, _PROOF_BYTES)
        _, release, rank, size = _HELLO.unpack(hello)
        if not hmac.compare_digest(proof, _proof(invitation, b"follower", nonce + hello)):
            refusal = f"it has another secret; {HINT}"
        elif (release.rstrip(b"\0"), size) != (__version__.encode(), invitation.size):
            refusal = f"it runs rollout {__version__} with tp_size={invitation.size}"
        elif rank not in missing:
            refusal = f"it has a rank {rank} already; each machine needs its own node_rank"
        else:
            connection.sendall(_WELCOME + _proof(invitation, b"leader", nonce + hello))
            return int(rank)
        connection.sendall(refusal.encode())
    return None


def connect(invitation: Invitation, rank: int) -> socket.socket:
    host, port, size, _, seconds = invitation
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection((host, port), _KNOCK_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 did not answer at {host}:{port} within {seconds:g} s: {error}") from None
            time.sleep(0.1)
    connection.settimeout(seconds)
    try:
        nonce = _read(connection, _NONCE_BYTES)
        hello = _HELLO.pack(secrets.token_bytes(_NONCE_BYTES), __version__.encode(), rank, size)
        connection.sendall(hello + _proof(invitation, b"follower", nonce + hello))
        first = connection.recv(1)
        if first != _WELCOME:
            reason = (first + connection.recv(500)).decode(errors="replace") or "it has ended"
        elif hmac.compare_digest(_read(connection, _PROOF_BYTES), _proof(invitation, b"leader", nonce + hello)):
            return _tuned(connection, seconds)
        else:
            reason = "it could not prove that it knows the secret"
    except OSError as error:
        reason = str(error)
    connection.close()
    raise ValueError(f"rank 0, at {host}:{port}, has turned rank {rank} away: {reason}")


def _proof(invitation: Invitation, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(invitation.secret.encode(), role + challenge, "sha256")


def _read(connection: socket.socket, count: int) -> bytes:
    """Fewer if the other side has closed. Unbuffered, because the channel reads what follows."""
    data = b""
    while len(data) < count and (more := connection.recv(count - len(data))):
        data += more
    return data


def _tuned(connection: socket.socket, seconds: float) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A machine that loses its power closes no connection.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
    return connection
