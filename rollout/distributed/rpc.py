"""Calls between two ranks, which arrive in the order in which they were made."""

from __future__ import annotations

import io
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_HEADER = struct.Struct("<bq")
_CALL, _RESULT, _ERROR = range(3)
_UNANSWERED = 0  # the number of a call that wants no reply


class RpcCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    reply: Future[Any] | None


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name) if module in ("builtins", "rollout.errors") else None
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise RuntimeError(f"a rank has sent a {module}.{name}, where only plain values are taken")
        return found


class RpcChannel:
    def __init__(self, connection: socket.socket, *, trusted: bool) -> None:
        """Unless the other end is `trusted`, it can send only plain values and errors."""
        self.socket = connection
        self._unpickler = pickle.Unpickler if trusted else _PlainUnpickler
        self._frames = Connection(connection.dup().detach())
        self._sending = threading.Lock()
        self._numbers = itertools.count(_UNANSWERED + 1)
        self._awaited: dict[int, Future[Any]] = {}
        self.lost: Future[None] = Future()

    def listen(self, serve: Callable[[RpcCall], None]) -> None:
        """`serve` runs on the thread that reads, so it must not wait."""
        threading.Thread(target=self._read, args=(serve,), name="rollout-rpc", daemon=True).start()

    def notify(self, name: str, *arguments: Any) -> None:
        self._send(_CALL, _UNANSWERED, (name, arguments))

    def call(self, name: str, *arguments: Any) -> Future[Any]:
        """If the channel is lost, the future never resolves: wait for `lost` too."""
        number, reply = next(self._numbers), Future[Any]()
        reply.set_running_or_notify_cancel()
        self._awaited[number] = reply
        try:
            self._send(_CALL, number, (name, arguments))
        except BaseException:
            del self._awaited[number]
            raise
        return reply

    def close(self) -> None:
        """From any thread. It frees one that is blocked in sending."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        with suppress(InvalidStateError):
            self.lost.set_result(None)

    def _send(self, kind: int, number: int, value: Any) -> None:
        frame = _HEADER.pack(kind, number) + pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                self._frames.send_bytes(frame)
        except BaseException as error:  # after part of a frame, the other end could read no more
            self.close()
            if not isinstance(error, OSError):
                raise

    def _read(self, serve: Callable[[RpcCall], None]) -> None:
        try:
            with suppress(OSError, EOFError):
                while True:
                    self._take(self._frames.recv_bytes(), serve)
        finally:
            self.close()
            with self._sending:
                self._frames.close()

    def _take(self, frame: bytes, serve: Callable[[RpcCall], None]) -> None:
        kind, number = _HEADER.unpack_from(frame)
        reply = None
        if kind != _CALL:
            reply = self._awaited.pop(number)
        elif number != _UNANSWERED:
            reply = Future()
            reply.add_done_callback(lambda done: self._answer(number, done))
        try:
            value = self._unpickler(io.BytesIO(memoryview(frame)[_HEADER.size :])).load()
        except Exception as error:
            if reply is None:
                raise
            kind, value = _ERROR, error
        if kind == _CALL:
            name, arguments = value
            serve(RpcCall(name, arguments, reply))
        elif reply is not None:
            (reply.set_result if kind == _RESULT else reply.set_exception)(value)

    def _answer(self, number: int, done: Future[Any]) -> None:
        error = RuntimeError("the call was cancelled") if done.cancelled() else done.exception()
        try:
            self._send(*((_RESULT, number, done.result()) if error is None else (_ERROR, number, error)))
        except Exception as unsendable:
            self._send(_ERROR, number, RuntimeError(repr(error or unsendable)))
