"""/sessions/ID, and the routes under it as a base URL."""

from __future__ import annotations

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from rollout.common.limits import MAX_NAME_LENGTH
from rollout.server.openai import chat_routes, routes
from rollout.server.transport import Route, reply


async def _check_id(session_id: Annotated[str, Path(max_length=MAX_NAME_LENGTH)]) -> None:
    """FastAPI does so, and puts it in the OpenAPI document."""


router = APIRouter(prefix="/sessions/{session_id}", route_class=Route, dependencies=[Depends(_check_id)])
for _part in (chat_routes.router, chat_routes.anthropic_router, routes.models_router):
    router.include_router(_part)


@router.get("")
async def get_session(session_id: str, request: Request) -> Response:
    record = request.app.state.sessions.get(session_id)
    return reply({"trajectories": await asyncio.to_thread(record.trajectories)})


@router.delete("")
async def delete_session(session_id: str, request: Request) -> Response:
    request.app.state.sessions.delete(session_id)
    return reply({"id": session_id, "deleted": True})


@router.post("/v1/completions", include_in_schema=False)
async def refuse_completions() -> Response:
    raise ValueError("a session records only chats; /v1/completions gives its ids with return_token_ids")
