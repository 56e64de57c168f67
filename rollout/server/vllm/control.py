"""vLLM's routes that pause, sleep, reset caches and abort. All but the last take their options in the query."""

from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from rollout.server.keys import OwnBody
from rollout.server.routes import control
from rollout.server.service import Served
from rollout.server.threads import in_thread
from rollout.server.transport import ListOf, Route, reply

router = APIRouter(route_class=Route)

_MAX_REQUEST_IDS = 65536


class NoBody(OwnBody):
    hint: ClassVar[str] = "this route takes its options in the query"


class NoOptions(BaseModel, extra="forbid"):
    pass


class PauseOptions(NoOptions):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


@router.post("/pause")
async def pause(service: Served, options: Annotated[PauseOptions, Query()], body: NoBody | None = None) -> Response:
    keep = "retract" if options.clear_cache else "in_place"
    await in_thread(service.engine.pause_generation, keep if options.mode == "keep" else options.mode)
    if options.clear_cache:
        await in_thread(service.engine.flush_cache)
    return reply({"status": "paused"})


@router.post("/resume")
async def resume(service: Served, options: Annotated[NoOptions, Query()], body: NoBody | None = None) -> Response:
    await in_thread(service.engine.continue_generation)
    return reply({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(service: Served) -> Response:
    return reply({"is_paused": service.engine.stats()["paused"]})


class SleepOptions(NoOptions):
    level: Annotated[int, Field(ge=0, le=2)] = 1
    mode: Literal["abort", "wait", "keep"] = "abort"
    reset_connector: bool = True  # of an outside store of KV, and there is none


@router.post("/sleep")
async def sleep(service: Served, options: Annotated[SleepOptions, Query()], body: NoBody | None = None) -> Response:
    """Level 0 only pauses, 1 also releases the memory, and 2 does not keep the weights."""
    await pause(service, PauseOptions(mode=options.mode, clear_cache=options.level > 0))
    if options.level > 0:
        await control.release_memory_occupation(service, control.Release(keep_weights=options.level == 1))
    return reply({"status": "sleeping", "level": options.level})


class WakeOptions(NoOptions):
    tags: list[Literal["weights", "kv_cache", "scheduling"]] = []


@router.post("/wake_up")
async def wake_up(service: Served, options: Annotated[WakeOptions, Query()], body: NoBody | None = None) -> Response:
    """Generation goes on once all the memory is back."""
    parts = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"], "scheduling": []}
    tags = [part for tag in options.tags or parts for part in parts[tag]]
    if tags:
        await control.resume_memory_occupation(service, control.Resume.model_validate({"tags": tags}))
    is_awake = not service.engine.stats()["released"]
    if is_awake:
        await in_thread(service.engine.continue_generation)
    return reply({"status": "awake" if is_awake else "sleeping", "tags": options.tags or None})


@router.get("/is_sleeping")
async def is_sleeping(service: Served) -> Response:
    stats = service.engine.stats()
    return reply({"is_sleeping": stats["paused"] or bool(stats["released"])})  # a pause is vLLM's level 0


class ResetOptions(NoOptions):
    reset_running_requests: bool = False
    reset_external: bool = False  # as `reset_connector`


# What was computed from media lasts only in cached pages.
@router.post("/reset_encoder_cache", name="reset_encoder_cache")
@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    service: Served, options: Annotated[ResetOptions, Query()], body: NoBody | None = None
) -> Response:
    if options.reset_running_requests:
        raise ValueError("reset_running_requests is not supported; call /pause?mode=keep and /resume, which do that")
    await in_thread(service.engine.flush_cache)
    return reply({"success": True})


class AbortRequests(OwnBody):
    request_ids: Annotated[ListOf[str], Field(max_length=_MAX_REQUEST_IDS)] | None = None


@router.post("/abort_requests")
async def abort_requests(body: AbortRequests, service: Served) -> Response:
    """Without ids, all."""
    if not body.request_ids:
        await in_thread(service.engine.abort_request, abort_all=True)
    for rid in body.request_ids or ():
        await in_thread(service.engine.abort_request, rid)
    return reply({"status": "aborted"})
