"""The /v1 routes for models, completions and embeddings."""

from fastapi import APIRouter, Response

from rollout.server.openai.completions import CompletionHandler
from rollout.server.openai.embeddings import embed
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import CompletionRequest, EmbeddingRequest
from rollout.server.service import Served, Service
from rollout.server.transport import CancellableRoute, EventStream, reply

router = APIRouter(prefix="/v1", route_class=CancellableRoute)
models_router = APIRouter(prefix="/v1", route_class=CancellableRoute)  # which a session's base URL has too


def _model(service: Service, adapter: str | None) -> Json:
    name = service.settings.served_model_name
    context = service.engine.stats()["context_length"]
    facts = {"created": service.started, "owned_by": "rollout", "root": service.model_path, "max_model_len": context}
    return {"id": adapter or name, "object": "model", "parent": adapter and name, **facts}


@models_router.get("/models")
async def list_models(service: Served) -> Response:
    adapters = service.engine.stats()["adapters"]
    return reply({"object": "list", "data": [_model(service, adapter) for adapter in (None, *adapters)]})


@models_router.get("/models/{name:path}")
async def get_model(name: str, service: Served) -> Response:
    return reply(_model(service, service.choose_adapter(name)))


@router.post("/completions")
async def complete(body: CompletionRequest, service: Served) -> Response:
    handler = await CompletionHandler.prepare(service, body)
    return EventStream(await handler.stream()) if body.stream else reply(await handler.whole())


@router.post("/embeddings")
async def embeddings(body: EmbeddingRequest, service: Served) -> Response:
    return reply(await embed(service, body))
