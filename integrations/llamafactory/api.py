"""LLaMA-Factory's API app, made to refuse what it would drop or take for something else."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from llamafactory.api import app as factory_app
from llamafactory.api.protocol import ChatCompletionRequest

# OpenAI's fields that change no reply.
_LABELS = ("user", "metadata", "store", "service_tier", "stream_options", "safety_identifier", "prompt_cache_key")
# Those that the app does not follow, with the value that asks for nothing. It reads the first as repetition_penalty.
_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
}


def create_app(model: Any) -> FastAPI:
    app: FastAPI = factory_app.create_app(model)
    app.add_exception_handler(ValueError, _bad_request)  # otherwise a bare 500
    app.middleware("http")(_check_fields)
    return app


async def _check_fields(request: Request, call_next: Any) -> Any:
    body = None
    if request.method == "POST" and request.url.path == "/v1/chat/completions":
        with suppress(ValueError, RecursionError):  # the app names the fault
            body = await request.json()
    followed = {*ChatCompletionRequest.model_fields, *_LABELS} - _NEUTRAL.keys()
    for name, value in body.items() if isinstance(body, dict) else ():
        if name not in followed and value not in (None, _NEUTRAL.get(name)):
            message = f"LLaMA-Factory's API does not follow {name:.80}; leave it out, or use `rollout serve`"
            return await _bad_request(request, ValueError(message))
    return await call_next(request)


async def _bad_request(request: Any, error: Exception) -> JSONResponse:
    """LLaMA-Factory's errors have a detail, and OpenAI's clients show a message."""
    return JSONResponse({"detail": str(error), "error": {"message": str(error)}}, 400)
