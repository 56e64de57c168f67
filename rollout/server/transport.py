"""How routes read JSON, reply, stream, and notice that their client has gone."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any, TypeVar

from fastapi import Request, Response, params
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import Field, SkipValidation
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rollout.server.errors import describe
from rollout.server.executor import large_request
from rollout.server.json_writer import is_small, pieces, to_json

T = TypeVar("T")
# A type for the OpenAPI document alone. The engine checks the value, so its errors read the same in any caller.
Unchecked = Annotated[T, SkipValidation]
# A plain list makes an error for each bad item, and a union of lists does so for each branch that does not fit.
ListOf = Annotated[list[T], Field(fail_fast=True)]

_LARGE_BODY_BYTES = 1 << 14  # which take some milliseconds to tokenise
_STREAM_SLICE_SECONDS = 0.002


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Made here because FastAPI would walk every token of the content in Python."""
    return _JsonReply(content, status, headers)


def error_reply(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None)
    return Response(to_json(body), status, headers, "application/json")


class _JsonReply(Response):
    def __init__(self, content: Any, status: int, headers: dict[str, str] | None) -> None:
        super().__init__(None, status, headers, "application/json")
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            parts = await _serialise(self._content, scope)
        except ValueError as error:
            await error_reply(error)(scope, receive, send)
            return
        finally:
            self._content = None  # a slow reader keeps only the bytes
        self.headers["content-length"] = str(sum(map(len, parts)))
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_parts(send, parts, more=False)


async def _serialise(content: Any, scope: Scope) -> list[bytes]:
    limits = scope["app"].state.service.settings.limits

    def in_pieces() -> list[bytes]:
        parts, size = [], 0
        for part in pieces(content):
            parts.append(part)
            size += len(part)
            limits.check("max_reply_bytes", size)
        return parts

    if not is_small(content):
        return await asyncio.to_thread(in_pieces)
    whole = to_json(content)
    if scope["method"] != "GET":  # however low the limit, the server can say how it is
        limits.check("max_reply_bytes", len(whole))
    return [whole]


async def _send_parts(send: Send, parts: list[bytes], more: bool) -> None:
    """Each is freed once the client has taken it."""
    parts.reverse()
    while parts:
        await send({"type": "http.response.body", "body": parts.pop(), "more_body": more or bool(parts)})
        if parts:
            await asyncio.sleep(0)


class _ParsedRequest(Request):
    """Hands FastAPI a body that has been read."""

    value: Any
    length: int

    async def body(self) -> bytes:
        return b"parsed" if self.length else b""

    async def json(self) -> Any:
        return self.value


class Route(APIRoute):
    cancels_on_disconnect = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                work = handler(await self._read_json(request))
                if self.cancels_on_disconnect and self.body_field is not None:
                    return await _while_connected(request.receive, work)
                return await work
            except Exception as error:
                answer = Response(status_code=499) if isinstance(error, ClientDisconnect) else error_reply(error)
                _clear_frames(error)
                return answer

        return handle

    async def _read_json(self, request: Request) -> Request:
        if self.body_field is None or isinstance(self.body_field.field_info, params.Form):
            return request
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"  # `curl -d` calls its JSON a form
        parsed = _ParsedRequest(request.scope, request.receive)
        parsed.value, parsed.length = await request.app.state.service.bodies.read(request.stream())
        large_request.set(parsed.length > _LARGE_BODY_BYTES)
        if large_request.get() and parsed.value is not None:
            # FastAPI would do this on the event loop. It lets a model's instance pass as it is.
            parsed.value, faults = await asyncio.to_thread(self.body_field.validate, parsed.value, loc=("body",))
            if faults:
                raise RequestValidationError(faults)
        return parsed


class CancellableRoute(Route):
    """For requests that compute: a client that leaves cancels its own. A command always runs to its end."""

    cancels_on_disconnect = True


def _clear_frames(error: BaseException | None) -> None:
    """They would keep a refused body until the next collection, which large lists of numbers do not bring on."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


async def _while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves, which frees its samples."""

    async def left() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(left())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Server-sent events. Once they have begun, a failure is an event too."""

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        super().__init__(headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        del self.headers["content-length"]
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await _while_connected(receive, self._pump(scope, send))

    async def _pump(self, scope: Scope, send: Send) -> None:
        async def emit(parts: list[bytes], more: bool = True) -> None:
            parts[0] = b"data: " + parts[0]
            parts[-1] += b"\n\n"
            await _send_parts(send, parts, more)

        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            rested = time.monotonic()
            try:
                async for event in self._events:
                    await emit(await _serialise(event, scope))
                    # With events waiting and a fast reader, nothing above gives way to other requests.
                    if time.monotonic() > rested + _STREAM_SLICE_SECONDS:
                        await asyncio.sleep(0)
                        rested = time.monotonic()
            except Exception as error:
                await emit([to_json({"error": describe(error)[1]["error"]})])
        await emit([b"[DONE]"], more=False)
