"""The routes that answer a chat, in three APIs. Each also stands under a session's base URL."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from rollout.server.anthropic_errors import as_anthropic
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.schema import ChatRequest
from rollout.server.openai.views.anthropic_reply import MessagesView
from rollout.server.openai.views.anthropic_request import CountRequest, MessagesRequest
from rollout.server.openai.views.responses_reply import ResponsesView
from rollout.server.openai.views.responses_request import ResponsesRequest
from rollout.server.openai.views.view import View
from rollout.server.service import Served, Service
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, EventStream, reply


class _AnthropicRoute(CancellableRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return as_anthropic(await handler(request))

        return handle


class _Holding(Response):
    """A response, and something that is held until it has been sent. A stream does its work only then."""

    def __init__(self, inner: Response, held: ExitStack) -> None:
        super().__init__()
        self._inner, self._held = inner, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await self._inner(scope, receive, send)


router = APIRouter(prefix="/v1", route_class=CancellableRoute)
anthropic_router = APIRouter(prefix="/v1/messages", route_class=_AnthropicRoute)


async def _answer(
    request: Request, service: Service, body: ChatRequest, respond: Callable[[ChatHandler], Awaitable[Response]]
) -> Response:
    name = request.path_params.get("session_id")
    if name is None:
        return await respond(await ChatHandler.prepare(service, body))
    with ExitStack() as held:
        sessions = request.app.state.sessions
        record = held.enter_context(sessions.use(name))
        handler = await ChatHandler.prepare(service, body, record)
        sessions.check_growth(record, (handler.n - 1) * len(handler.prompts[0]))
        response = await respond(handler)
        return _Holding(response, held.pop_all()) if body.stream else response


async def _view(request: Request, service: Service, body: ChatRequest, view: Callable[[ChatHandler], View]) -> Response:
    return await _answer(request, service, body, lambda h: view(h).stream() if body.stream else view(h).whole())


@router.post("/chat/completions")
async def chat(body: ChatRequest, request: Request, service: Served) -> Response:
    async def respond(handler: ChatHandler) -> Response:
        return EventStream(await handler.stream()) if body.stream else reply(await handler.whole())

    return await _answer(request, service, body, respond)


@router.post("/responses")
async def responses(body: ResponsesRequest, request: Request, service: Served) -> Response:
    asked = await off_loop(body.as_chat)
    return await _view(request, service, asked, lambda handler: ResponsesView(handler, body, service.engine))


@anthropic_router.post("")
async def messages(body: MessagesRequest, request: Request, service: Served) -> Response:
    asked = await off_loop(body.as_chat, service)
    return await _view(request, service, asked, lambda handler: MessagesView(handler, body.stop_sequences or []))


@anthropic_router.post("/count_tokens")
async def count_tokens(body: CountRequest, request: Request, service: Served) -> Response:
    name = request.path_params.get("session_id")
    record = None if name is None else request.app.state.sessions.peek(name)
    handler = await ChatHandler.prepare(service, await off_loop(body.as_chat, service), record, only_counts=True)
    await handler.spell_out_media()
    return reply({"input_tokens": len(handler.prompts[0])})
