"""Our errors in the shape of Anthropic's. The gate needs them before torch is imported."""

from __future__ import annotations

import json
from typing import Any

from fastapi import Response

from rollout.server.json_writer import to_json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    410: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(status: int, body: dict[str, Any]) -> dict[str, Any]:
    error = body["error"]
    message = error if isinstance(error, str) else error["message"]
    if isinstance(error, dict) and error["code"] == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # the words that its agents look for
    return {"type": "error", "error": {"type": _TYPES.get(status, "invalid_request_error"), "message": message}}


def as_anthropic(response: Response) -> Response:
    """Any response but an error stays as it is."""
    if response.status_code < 400 or not response.body:
        return response
    body = anthropic_error(response.status_code, json.loads(bytes(response.body)))
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Response(to_json(body), response.status_code, headers)
