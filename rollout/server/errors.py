"""From an exception to a status and a body."""

from __future__ import annotations

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from rollout.errors import ClosedError, ContextLengthError, OutOfMemoryError, SampleError, StateError

logger = logging.getLogger("rollout")

_MAX_MESSAGE_LENGTH = 2000


class BusyError(RuntimeError):
    """The server cannot take the request now, and may later."""


class NotFoundError(ValueError):
    pass


# The first that fits. RolloutClient turns the names back into exceptions.
_KINDS: list[tuple[type[Exception], int, str]] = [
    (NotFoundError, 404, "not_found_error"),
    (ValueError, 400, "invalid_request_error"),
    (RequestValidationError, 400, "invalid_request_error"),
    (ClosedError, 503, "state_error"),
    (StateError, 400, "state_error"),
    (OutOfMemoryError, 503, "out_of_memory_error"),
    (BusyError, 503, "busy_error"),
    (SampleError, 422, "sample_error"),
    (ConnectionError, 400, "transfer_error"),  # of weights, from a trainer
    (TimeoutError, 400, "timeout_error"),
]


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """One body has all the shapes that clients look for: SGLang's flat and nested ones, and OpenAI's."""
    status, kind = next(
        ((status, kind) for cls, status, kind in _KINDS if isinstance(error, cls)), (500, "server_error")
    )
    message, param = str(error), None
    if isinstance(error, HTTPException):
        status = error.status_code
        kind = "invalid_request_error"
        message = error.detail
    elif isinstance(error, RequestValidationError | ValidationError):
        # A union reports each of its branches, and the deepest comes closest to what was meant.
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        place = [str(part) for part in fault["loc"]]
        param = ".".join(place[1:] or place if isinstance(error, RequestValidationError) else place)
        # One of our own checks names its field itself.
        message = str(fault["ctx"]["error"]) if fault["type"] == "value_error" else f"{param}: {fault['msg']}"
    elif status == 500:
        logger.error("A request failed", exc_info=error)
        message = f"{type(error).__name__}: {error}"
    if len(message) > _MAX_MESSAGE_LENGTH:  # it quotes the request, and the body repeats it
        message = f"{message[: _MAX_MESSAGE_LENGTH // 2]} ... {message[-_MAX_MESSAGE_LENGTH // 2 :]}"
    message = message.encode(errors="replace").decode()
    param = param and param[:_MAX_MESSAGE_LENGTH]
    fields = {"message": message, "type": kind, "param": param, "code": status}
    nested = {**fields, "retryable": status == 503}
    if isinstance(error, ContextLengthError):  # OpenAI's clients read the nested code, and SGLang's the flat one
        nested["code"] = "context_length_exceeded"
    return status, {"object": "error", **fields, "success": False, "error": nested}
