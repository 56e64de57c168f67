"""All the routes, around one engine."""

from __future__ import annotations

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from rollout.server.openai import api as openai
from rollout.server.openai import batch_routes
from rollout.server.openai.batches import Batches
from rollout.server.openai.sessions.store import SessionStore
from rollout.server.routes import (
    adapters,
    control,
    generation,
    info,
    labels,
    rollouts,
    scoring,
    sync,
    tokens,
    unsupported,
    weight_checks,
    weights,
)
from rollout.server.service import Service
from rollout.server.transport import error_reply
from rollout.server.vllm import adapters as vllm_adapters
from rollout.server.vllm import control as vllm_control
from rollout.server.vllm import generate as vllm_generate
from rollout.server.vllm import info as vllm_info
from rollout.version import __version__

_NATIVE = generation, rollouts, scoring, labels, tokens, control, weights, weight_checks, adapters, sync, info
_VLLM = vllm_generate, vllm_control, vllm_adapters, vllm_info
_ERROR = {"description": "The body's `message` names the cause"}


def create_app(service: Service, batches: Batches) -> FastAPI:
    # No /docs: its page would load scripts from another host.
    app = FastAPI(
        title="rollout", version=__version__, docs_url=None, redoc_url=None, responses={"4XX": _ERROR, 503: _ERROR}
    )
    app.state.service, app.state.batches = service, batches
    app.state.sessions = SessionStore(service.settings.limits)
    app.add_exception_handler(HTTPException, lambda _, error: error_reply(error))
    for part in (*_NATIVE, *_VLLM, unsupported, openai, batch_routes):
        app.include_router(part.router)
    return app
