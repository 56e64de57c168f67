"""A local socket on which a sender announces buckets, and the server says when it has copied each.

On a GPU a bucket is copied in a millisecond, and an HTTP request with its hops between threads takes several.
"""

import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from weight_sync.transport import staging

_MOST_BYTES = 1 << 26


class ControlSocket:
    """One end. Messages are lines of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")

    def send(self, message: Any, seconds: float) -> None:
        with self._waiting(seconds):
            self._socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> Any:
        with self._waiting(seconds):
            line = self._lines.readline(_MOST_BYTES)
            if not line.endswith(b"\n"):
                raise EOFError
        return json.loads(line)

    def close(self) -> None:
        """Wakes whoever waits at either end, even if a forked worker has a copy of the socket."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._socket.close()

    @contextmanager
    def _waiting(self, seconds: float) -> Iterator[None]:
        try:
            self._socket.settimeout(seconds)
            yield
        except TimeoutError:
            raise TimeoutError(f"the other end of the staging buffers did nothing for {seconds:g} s") from None
        except (OSError, EOFError, ValueError):
            raise ConnectionError("the other end of the staging buffers has closed them") from None


@contextmanager
def offer() -> Iterator[tuple[socket.socket, str | None]]:
    """A listener, and the name by which a server can reach it until the block ends; None if there is no place."""
    path = staging.SHARED_FOLDER / f"weight-sync-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(path))
            path.chmod(0o600)
            listener.listen(1)
        except OSError:
            name = None
        else:
            name = path.name
        try:
            yield listener, name
        finally:
            with suppress(OSError):
                path.unlink()


def accept(listener: socket.socket) -> ControlSocket:
    """Once the server has said that it is connected."""
    listener.setblocking(False)
    return ControlSocket(listener.accept()[0])


def connect(name: str) -> ControlSocket | None:
    """None if the sender's socket cannot be reached, as between some containers. Buckets then go by HTTP."""
    path = staging.SHARED_FOLDER / staging.checked_name(name)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(1)
    if path.is_symlink() or connection.connect_ex(str(path)):
        connection.close()
        return None
    return ControlSocket(connection)
