"""What every request passes before a route sees it."""

from __future__ import annotations

import hmac
import ipaddress

from fastapi import HTTPException, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.server.errors import BusyError
from rollout.server.settings import Settings
from rollout.server.transport import error_reply, reply


class Gate:
    """Answers from the moment the port is open. `app` is set while there is an engine."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.app: ASGIApp | None = None
        self.absence = "starting"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def metered() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        await self._choose(scope["path"], Headers(scope=scope))(scope, metered, send)

    def _choose(self, path: str, headers: Headers) -> ASGIApp | Response:
        key = self._settings.api_key
        if key is not None and path != "/health":
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(token.encode(), key.encode()) and scheme.lower() == "bearer"):
                return reply({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
        try:
            self._refuse_web_pages(headers)
            self._check_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            return error_reply(error)
        return self.app or error_reply(BusyError(f"the server is {self.absence}"))

    def _refuse_web_pages(self, headers: Headers) -> None:
        """Without CORS a page cannot read our replies, but its requests would still take effect, on loopback too."""
        # An image or a link brings no origin.
        from_page = "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if from_page and not {headers.get("origin"), "*"} & {*self._settings.allowed_origins}:
            raise HTTPException(403, "requests from web pages are refused; see --allowed-origins")
        # Nor does a page whose own name has been pointed at loopback, and that one could read our replies.
        names = self._settings.local_names
        if names is not None and not _is_local(headers.get("host", "localhost"), names):
            raise HTTPException(
                403, "the Host is not this machine; behind a proxy, use --api-key or --allow-no-api-key"
            )

    def _check_size(self, size: int) -> None:
        try:
            self._settings.limits.check("max_body_bytes", size)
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
