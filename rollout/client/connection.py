"""HTTP for blocking and async callers alike. Requests run on a thread of ours, so any thread or event loop may call."""

from __future__ import annotations

import asyncio
import errno
import io
import json
import os
import reprlib
import socket
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import aiohttp

from rollout.errors import ContextLengthError, OutOfMemoryError, SampleError, StateError
from rollout.server.sockets import tune

T = TypeVar("T")

# No limit on a reply's time: a paused server answers when it is continued.
_PATIENT = aiohttp.ClientTimeout(total=None, sock_connect=60)
_BRIEF = aiohttp.ClientTimeout(total=1)  # for /health, which a launch asks until its own deadline
_REPORTED = "reported_by_server"
_ERRORS: dict[str, type[Exception]] = {
    "invalid_request_error": ValueError,
    "not_found_error": ValueError,
    "state_error": StateError,
    "out_of_memory_error": OutOfMemoryError,
    "sample_error": SampleError,
    "transfer_error": ConnectionError,
    "timeout_error": TimeoutError,
}


class Answer(NamedTuple):
    data: bytes
    headers: Mapping[str, str]

    @property
    def json(self) -> Any:
        return json.loads(self.data or b"null")


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class _Loop(asyncio.SelectorEventLoop):
    """aiohttp shows its sockets nowhere else."""

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        _sockets.add(sock)
        tune(sock)
        await super().sock_connect(sock, address)


def _close_inherited_sockets() -> None:
    """A data loader's worker would hold them open, and hide from the server that a request or its caller has ended."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


class Connection:
    def __init__(self, url: str, api_key: str | None, explain: Callable[[], str]) -> None:
        """`explain` says what is known of why the server cannot be reached."""
        self._url, self._explain, self.process = url, explain, os.getpid()
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None
        self._lock, self._closed = threading.RLock(), False
        self._loop, self._closing = _Loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="rollout-client", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Calls that are still waiting raise StateError."""
        if self.process != os.getpid():  # before the lock, which a fork may have copied while it was held
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def call(self, method: str, path: str, body: Any = None) -> Answer:
        return self._wait(self._fetch(method, path, _encode(body)))

    async def async_call(self, method: str, path: str, body: Any = None) -> Answer:
        return await self._await(self._fetch(method, path, _encode(body)))

    def stream(
        self, path: str, body: Any = None, keep: object = None, read: Callable[[Any], Any] = dict
    ) -> Generator[Any, None, None]:
        """The request starts now, and ends when the iterator is closed or dropped. Until then, `keep` stays alive."""

        def follow(_: object) -> Generator[Any, None, None]:
            response = self._wait(self._open("POST", path, _encode(body)))
            with self._closing_response(response):
                yield None  # taken below: only a started generator cleans up when it is dropped
                pending = bytearray()
                while (events := self._wait(_read_events(response, pending))) is not None:
                    yield from map(read, map(_event, events))

        followed = follow(keep)
        next(followed)
        return followed

    async def async_stream(
        self, path: str, body: Any = None, keep: object = None, read: Callable[[Any], Any] = dict
    ) -> AsyncGenerator[Any, None]:
        async def follow(_: object) -> AsyncGenerator[Any, None]:
            response = await self._await(self._open("POST", path, _encode(body)))
            with self._closing_response(response):
                yield None  # as in `stream`
                pending = bytearray()
                while (events := await self._await(_read_events(response, pending))) is not None:
                    for event in events:
                        yield read(_event(event))

        followed = follow(keep)
        await anext(followed)
        return followed

    @contextmanager
    def _closing_response(self, response: aiohttp.ClientResponse) -> Iterator[None]:
        try:
            yield
        finally:
            with suppress(RuntimeError):  # our loop has closed, and the response with it
                self._loop.call_soon_threadsafe(response.close)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        with self._started(work) as future:
            return future.result()

    async def _await(self, work: Coroutine[Any, Any, T]) -> T:
        with self._started(work) as future:
            return await asyncio.wrap_future(future)

    @contextmanager
    def _started(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """However the caller stops waiting, the connection closes, and the server aborts the request."""
        shut = StateError("the client is shut down; create a new one")
        if self.process != os.getpid():
            work.close()
            raise StateError("the stream was opened before this process was forked; start one in this process")
        with self._lock:
            if self._closed:
                work.close()
                raise shut
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            yield future
        except (CancelledError, asyncio.CancelledError):
            if self._closed:
                raise shut from None
            raise
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            if _REPORTED in vars(error):  # the server's own TimeoutError
                raise
            if self._closed:
                raise shut from None
            raise ConnectionError(self._describe(error)) from None
        finally:
            with suppress(RuntimeError):
                future.cancel()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return "each call in flight takes a file descriptor, and this process has no more: raise `ulimit -n`"
        if isinstance(error, asyncio.TimeoutError):
            return f"the server at {self._url} does not answer in time"
        return f"the server at {self._url} does not answer ({error}){self._explain()}"

    # On our thread

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            if self._session is not None:
                await self._session.close()
            await asyncio.sleep(0)

        self._loop.run_until_complete(until_closed())
        self._loop.close()

    async def _open(self, method: str, path: str, data: bytes | None) -> aiohttp.ClientResponse:
        if self._session is None:
            # No limit on connections, or the call that continues a paused server would wait behind the others.
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=self._headers)
        payload = None if data is None else io.BytesIO(data) if len(data) > 1 << 20 else data
        timeout = _BRIEF if path == "/health" else _PATIENT
        response = await self._session.request(
            method, self._url + path, data=payload, timeout=timeout, allow_redirects=False
        )
        if response.status == 200:
            return response
        async with response:
            text = await response.text(errors="replace")
        if response.status == 401:
            raise PermissionError(f"the server at {self._url} refused the API key; pass the right api_key")
        try:
            error = _exception(json.loads(text)["error"])
        except (ValueError, KeyError, TypeError):
            error = RuntimeError(f"{self._url}{path} answered {response.status}: {text:.200}")
        raise error

    async def _fetch(self, method: str, path: str, data: bytes | None) -> Answer:
        async with await self._open(method, path, data) as response:
            return Answer(await response.read(), response.headers)


async def _read_events(response: aiohttp.ClientResponse, pending: bytearray) -> list[bytearray] | None:
    """Those that have arrived whole; None after the last."""
    if not (data := await response.content.readany()):
        return None
    searched = max(len(pending) - 1, 0)
    pending += data
    if pending.find(b"\n\n", searched) < 0:  # a long event comes in many pieces
        return []
    *events, rest = pending.split(b"\n\n")
    pending[:] = rest
    return [event.removeprefix(b"data: ") for event in events if event != b"data: [DONE]"]


def _event(data: bytearray) -> Any:
    event = json.loads(data)
    if "error" in event:
        raise _exception(event["error"])
    return event


def _exception(error: Mapping[str, Any]) -> Exception:
    too_long = error.get("code") == "context_length_exceeded"
    kind = ContextLengthError if too_long else _ERRORS.get(error["type"], RuntimeError)
    exception = kind(error["message"])
    setattr(exception, _REPORTED, True)
    return exception


def _encode(body: Any) -> bytes | None:
    try:
        return None if body is None else json.dumps(body, default=_plain, separators=(",", ":")).encode()
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the arguments cannot be sent as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes | bytearray):
        return list(value)
    if callable(value):
        raise ValueError(
            f"{reprlib.repr(value)} is code, which a server does not take: name a logit processor that was registered "
            "with --logit-processors, and give tools as JSON schemas"
        )
    raise TypeError(f"{reprlib.repr(value)} is a {type(value).__name__}")
