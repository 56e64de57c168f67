"""What every request passes before a route sees it."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import time
from contextlib import suppress

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.protocol.server_limits import ServerLimits
from rollout.server.anthropic_errors import as_anthropic
from rollout.server.errors import BusyError
from rollout.server.settings import Settings
from rollout.server.transport import error_reply

_LINGER_SECONDS = 10


class Gate:
    """Answers from the moment the port is open. `app` is set while there is an engine."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.app: ASGIApp | None = None
        self.unavailable_reason = "starting"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        limiter = _BodyLimiter(self._settings.limits, headers, receive, send)
        chosen = self._choose(scope["path"], headers)
        if isinstance(chosen, Response) and "anthropic-version" in headers:
            chosen = as_anthropic(chosen)
        await chosen(scope, limiter.receive, limiter.send)

    def _choose(self, path: str, headers: Headers) -> ASGIApp | Response:
        key = self._settings.api_key
        if key is not None and path != "/health":
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")  # Anthropic's header
            if not any(hmac.compare_digest(each.encode(), key.encode()) for each in given):
                return JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
        refusal = self._web_page_refusal(headers)
        if refusal is not None:
            return error_reply(HTTPException(403, refusal))
        return self.app or error_reply(BusyError(f"the server is {self.unavailable_reason}"))

    def _web_page_refusal(self, headers: Headers) -> str | None:
        """Without CORS a page cannot read our replies, but its requests would still take effect, on loopback too."""
        # An image or a link brings no origin.
        from_page = "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if from_page and not {headers.get("origin"), "*"} & {*self._settings.allowed_origins}:
            return "requests from web pages are refused; see --allowed-origins"
        # Nor does a page whose own name has been pointed at loopback, and that one could read our replies.
        names = self._settings.local_names
        if names is not None and not _is_local(headers.get("host", "localhost"), names):
            return "the Host is not this machine; behind a proxy, use --api-key or --allow-no-api-key"
        return None


class _BodyLimiter:
    """Holds a request's body to its limits of size and time."""

    def __init__(self, limits: ServerLimits, headers: Headers, receive: Receive, send: Send) -> None:
        self._limits = limits
        self._receive, self._send = receive, send
        self._arriving = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        self._announced = int(headers.get("content-length", 0))
        self._received = 0  # bytes
        self._waited = 0.0  # seconds
        self._hanging_up = False

    async def receive(self) -> Message:
        if not self._arriving:  # what comes next is the client's leaving
            return await self._receive()
        _check_size(self._limits, self._announced)
        start, seconds = time.monotonic(), self._limits.max_body_seconds
        try:
            message = await asyncio.wait_for(self._receive(), seconds - self._waited)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {seconds} s (--max-body-seconds)") from None
        self._waited += time.monotonic() - start
        self._arriving = message.get("more_body", False)
        self._received += len(message.get("body", b""))
        _check_size(self._limits, self._received)
        return message

    async def send(self, message: Message) -> None:
        """A reply that comes before the body's end closes the connection, or an endless body would go on."""
        if message["type"] == "http.response.start" and self._arriving:
            self._hanging_up = True
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        elif self._hanging_up and not message.get("more_body"):
            # Most clients read nothing until they have sent everything, and would see only a broken pipe.
            await self._send({**message, "more_body": True})
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._discard_body(), _LINGER_SECONDS)
            message = {"type": "http.response.body"}
        await self._send(message)

    async def _discard_body(self) -> None:
        while (await self._receive()).get("more_body"):
            pass


def _check_size(limits: ServerLimits, size: int) -> None:
    try:
        limits.check("max_body_bytes", size)
    except ValueError as error:
        raise HTTPException(413, str(error)) from None


def _is_local(host: str, names: tuple[str, ...]) -> bool:
    """An address counts: unlike a name, it cannot be pointed elsewhere."""
    name = (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0].lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", *map(str.lower, names))
    return True
