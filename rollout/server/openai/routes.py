"""The /v1 routes for models, completions, chats and embeddings."""

from fastapi import APIRouter, Response

from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.completions import CompletionHandler
from rollout.server.openai.embeddings import embed
from rollout.server.openai.handler import Handler, Json
from rollout.server.openai.schema import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from rollout.server.service import Served, Service
from rollout.server.transport import CancellableRoute, EventStream, reply

router = APIRouter(prefix="/v1", route_class=CancellableRoute)


def _model(service: Service, adapter: str | None) -> Json:
    name = service.settings.served_model_name
    context = service.engine.stats()["context_length"]
    facts = {"created": service.started, "owned_by": "rollout", "root": service.model_path, "max_model_len": context}
    return {"id": adapter or name, "object": "model", "parent": adapter and name, **facts}


@router.get("/models")
async def list_models(service: Served) -> Response:
    adapters = service.engine.stats()["adapters"]
    return reply({"object": "list", "data": [_model(service, adapter) for adapter in (None, *adapters)]})


@router.get("/models/{name:path}")
async def get_model(name: str, service: Served) -> Response:
    return reply(_model(service, service.choose_adapter(name)))


async def _respond(kind: type[Handler], service: Service, body: GenerationRequest) -> Response:
    handler = await kind.prepare(service, body)
    if body.stream:
        return EventStream(await handler.stream())
    return reply(await handler.whole())


@router.post("/completions")
async def complete(body: CompletionRequest, service: Served) -> Response:
    return await _respond(CompletionHandler, service, body)


@router.post("/chat/completions")
async def chat(body: ChatRequest, service: Served) -> Response:
    return await _respond(ChatHandler, service, body)


@router.post("/embeddings")
async def embeddings(body: EmbeddingRequest, service: Served) -> Response:
    return reply(await embed(service, body))
