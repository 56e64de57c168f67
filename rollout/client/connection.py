"""HTTP for blocking and async callers alike. Requests run on a thread of ours, so any thread or event loop may call."""

from __future__ import annotations

import asyncio
import errno
import io
import json
import os
import queue
import reprlib
import socket
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import aiohttp

from rollout.errors import ContextLengthError, OutOfMemoryError, SampleError, StateError
from rollout.protocol.sockets import tune

T = TypeVar("T")

# No limit on a reply's time: a paused server answers when it is continued.
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=60)
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=1)  # for /health, which a launch asks until its own deadline
SHUT_DOWN = "the client is shut down; create a new one"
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


@dataclass(eq=False)
class _Job:
    work: Callable[[], Coroutine[Any, Any, Any]]
    wake_caller: Callable[[], object]
    task: asyncio.Task[Any] | None = None


class Stream:
    """It exists before its response does, so a caller that is interrupted at any point has something to close."""

    _response: aiohttp.ClientResponse | None = None

    def __init__(self, request: Callable[[], Awaitable[aiohttp.ClientResponse]], soon: Callable[..., None]) -> None:
        """`soon` runs a function on the connection's thread."""
        self._request = request
        self._soon = soon
        self._pending = bytearray()

    async def open(self) -> None:
        self._response = await self._request()

    async def read(self) -> list[bytearray] | None:
        """The events that have arrived whole; None after the last."""
        assert self._response is not None
        data = await self._response.content.readany()
        if not data:
            return None
        searched = max(len(self._pending) - 1, 0)
        self._pending += data
        if self._pending.find(b"\n\n", searched) < 0:  # a long event comes in many pieces
            return []
        *events, self._pending = self._pending.split(b"\n\n")
        return [event.removeprefix(b"data: ") for event in events if event != b"data: [DONE]"]

    def close(self) -> None:
        """From any thread."""
        self._soon(self._close)

    def _close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            response.close()

    def __del__(self) -> None:
        """Ctrl-C may have come just as it was to be closed."""
        if self._response is not None:
            self._soon(self._response.close)


class Connection:
    """Callers take no lock, not even that of a `Future`: Ctrl-C or a fork could leave it held, and stop our thread."""

    def __init__(self, url: str, api_key: str | None, explain: Callable[[], str]) -> None:
        """`explain` says what is known of why the server cannot be reached."""
        self._url = url
        self._explain = explain
        self.process = os.getpid()
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None
        self._jobs: set[_Job] = set()  # for which a caller waits
        self._closed = False
        self._loop, self._closing = _Loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="rollout-client", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Calls that are still waiting raise StateError."""
        if self.process != os.getpid():
            return
        self._closed = True
        self._soon(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def is_usable(self) -> bool:
        return self.process == os.getpid() and not self._closed

    def call(self, method: str, path: str, body: Any = None) -> Answer:
        return self._wait(partial(self._fetch, method, path, _encode(body)))

    async def async_call(self, method: str, path: str, body: Any = None) -> Answer:
        return await self._await(partial(self._fetch, method, path, _encode(body)))

    def prepare_stream(self, path: str, body: Any = None) -> Stream:
        """Nothing is sent yet."""
        return Stream(partial(self._open, "POST", path, _encode(body)), self._soon)

    def first_event(self, stream: Stream) -> Any:
        """Opens the stream, and leaves it open."""
        self._wait(stream.open)
        while (events := self._wait(stream.read)) is not None:
            if events:
                return _event(events[0])
        raise ConnectionError(f"the server at {self._url} ended a stream without an answer")

    def stream(
        self, path: str, body: Any = None, keep: object = None, read: Callable[[Any], Any] = dict
    ) -> Generator[Any, None, None]:
        """The request starts now, and ends when the iterator is closed or dropped. Until then, `keep` stays alive."""

        def follow(_: object) -> Generator[Any, None, None]:
            stream = self.prepare_stream(path, body)
            try:
                self._wait(stream.open)
                yield None  # taken below: only a started generator cleans up when it is dropped
                while (events := self._wait(stream.read)) is not None:
                    yield from map(read, map(_event, events))
            finally:
                stream.close()

        followed = follow(keep)
        try:
            next(followed)
        except BaseException:  # whose traceback would keep the generator, and the request with it
            followed.close()
            raise
        return followed

    async def async_stream(
        self, path: str, body: Any = None, keep: object = None, read: Callable[[Any], Any] = dict
    ) -> AsyncGenerator[Any, None]:
        async def follow(_: object) -> AsyncGenerator[Any, None]:
            stream = self.prepare_stream(path, body)
            try:
                await self._await(stream.open)
                yield None  # as in `stream`
                while (events := await self._await(stream.read)) is not None:
                    for event in events:
                        yield read(_event(event))
            finally:
                stream.close()

        followed = follow(keep)
        await anext(followed)
        return followed

    def _wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """However the caller stops waiting, the connection closes, and the server aborts the request."""
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        job = _Job(work, partial(ended.put, None))
        try:
            self._start(job)
            ended.get()
        except BaseException:
            self._soon(partial(self._cancel, job))
            raise
        return cast("T", self._result(job))

    async def _await(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        ended, callers_loop = asyncio.Event(), asyncio.get_running_loop()
        job = _Job(work, partial(callers_loop.call_soon_threadsafe, ended.set))
        try:
            self._start(job)
            await ended.wait()
        except BaseException:
            self._soon(partial(self._cancel, job))
            raise
        return cast("T", self._result(job))

    def _start(self, job: _Job) -> None:
        if self.process != os.getpid():
            raise StateError("the stream was opened before this process was forked; start one in this process")
        self._jobs.add(job)  # first: either our thread finds it there as it ends, or this one finds us closed
        if self._closed:
            raise StateError(SHUT_DOWN)
        self._soon(partial(self._begin, job))

    def _soon(self, callback: Callable[[], None]) -> None:
        if self.process == os.getpid():
            with suppress(RuntimeError):  # our loop has closed, and every response with it
                try:
                    self._loop.call_soon_threadsafe(callback)
                except KeyboardInterrupt:  # which may have come between queueing it and waking the loop
                    self._loop.call_soon_threadsafe(lambda: None)
                    raise

    def _result(self, job: _Job) -> Any:
        if job.task is None or job.task.cancelled():
            raise StateError(SHUT_DOWN)
        try:
            return job.task.result()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            if _REPORTED in vars(error):  # the server's own TimeoutError
                raise
            if self._closed:
                raise StateError(SHUT_DOWN) from None
            raise ConnectionError(self._describe(error)) from None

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
        for job in self._jobs.copy():
            self._end(job)

    def _begin(self, job: _Job) -> None:
        if not self._closed:
            job.task = self._loop.create_task(job.work())
            job.task.add_done_callback(lambda _: self._end(job))

    def _end(self, job: _Job) -> None:
        self._jobs.discard(job)
        if job.task is not None and not job.task.cancelled():
            job.task.exception()  # or asyncio would log one whose caller has left
        with suppress(RuntimeError):  # the caller's event loop has closed
            job.wake_caller()

    def _cancel(self, job: _Job) -> None:
        if job.task is None:
            self._jobs.discard(job)
        else:
            job.task.cancel()

    async def _open(self, method: str, path: str, data: bytes | None) -> aiohttp.ClientResponse:
        if self._session is None:
            # No limit on connections, or the call that continues a paused server would wait behind the others.
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=self._headers)
        payload = None if data is None else io.BytesIO(data) if len(data) > 1 << 20 else data
        timeout = _HEALTH_TIMEOUT if path == "/health" else _CALL_TIMEOUT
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
            "with --logit-processors"
        )
    raise TypeError(f"{reprlib.repr(value)} is a {type(value).__name__}")
