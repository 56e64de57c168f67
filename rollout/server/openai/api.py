"""All the routes of OpenAI's and Anthropic's APIs but those of files and batches."""

from fastapi import APIRouter

from rollout.server.openai import chat_routes, routes, session_routes

router = APIRouter()
for _part in (routes.models_router, routes.router, chat_routes.router, chat_routes.anthropic_router):
    router.include_router(_part)
router.include_router(session_routes.router)
