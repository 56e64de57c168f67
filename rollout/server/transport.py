"""How routes read JSON, reply, stream, and notice that their client has gone."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import pydantic_core
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, SkipValidation, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rollout.server.errors import describe

logger = logging.getLogger("rollout")

T = TypeVar("T")
# A type for the OpenAPI document alone. The engine checks the value, so its errors read the same in any caller.
Unchecked = Annotated[T, SkipValidation]


class Body(BaseModel):
    """The body of a native route. SGLang ignores keys that it does not know, and its clients rely on that."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    @model_validator(mode="after")
    def _note_unknown(self) -> Body:
        unknown = [key for key, value in (self.model_extra or {}).items() if not self.check_unknown(key, value)]
        for key in unknown[:16]:
            _warn_once(type(self).__name__, key[:80])
        return self

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        """Raise if a key that is no field must not be ignored. True if it needs no warning either."""
        return False


@lru_cache(maxsize=1024)
def _warn_once(body: str, key: str) -> None:
    logger.warning("Ignoring the unknown key %r in %s requests", key, body)


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Made here because FastAPI would walk every token of the content in Python."""
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def error_reply(error: Exception) -> Response:
    status, body = describe(error)
    return reply(body, status, {"Retry-After": "1"} if status == 503 else getattr(error, "headers", None))


class _JsonRequest(Request):
    async def json(self) -> Any:
        try:
            return pydantic_core.from_json((await self.body()).removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            reason = "it is nested more than 200 levels deep" if "recursion limit" in str(error) else error
            raise HTTPException(400, f"the body is not JSON in UTF-8 that the server reads: {reason}") from None


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            headers = MutableHeaders(scope=request.scope)
            if not headers.get("content-type", "").startswith("multipart/"):
                headers["content-type"] = "application/json"  # `curl -d` calls its JSON a form
            try:
                return await handler(_JsonRequest(request.scope, request.receive))
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return error_reply(error)

        return handle


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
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
            await while_connected(receive, self._pump(send))

    async def _pump(self, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})

        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async for event in self._events:
                    await emit(pydantic_core.to_json(event, inf_nan_mode="null"))
            except Exception as error:
                await emit(pydantic_core.to_json({"error": describe(error)[1]["error"]}))
        await emit(b"[DONE]", more=False)
