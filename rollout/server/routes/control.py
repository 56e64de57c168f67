"""Pause, abort, flush and memory."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from rollout.core.stats import EngineStats
from rollout.errors import StateError
from rollout.server.keys import Body
from rollout.server.service import Served, Service
from rollout.server.threads import in_thread
from rollout.server.transport import Route, Unchecked, reply

router = APIRouter(route_class=Route)

Seconds = Annotated[float, Query(ge=0, le=3600)]


class Pause(Body):
    mode: Unchecked[Literal["abort", "wait", "retract", "in_place"]] = "abort"


@router.post("/pause_generation")
async def pause_generation(service: Served, body: Pause | None = None) -> Response:
    await in_thread(service.engine.pause_generation, (body or Pause()).mode)
    return reply({"message": "Generation is paused.", "status": "ok"})


@router.post("/continue_generation")
async def continue_generation(service: Served, body: Body | None = None) -> Response:
    await in_thread(service.engine.continue_generation)
    return reply({"message": "Generation goes on.", "status": "ok"})


class Abort(Body):
    rid: Unchecked[str | None] = ""
    abort_all: Unchecked[bool] = False
    within: Unchecked[float] = 30  # over HTTP, an abort can overtake its request


@router.post("/abort_request")
async def abort_request(body: Abort, service: Served) -> Response:
    await in_thread(service.engine.abort_request, body.rid, body.abort_all, within=body.within)
    return Response()


class Flush(Body):
    timeout: Annotated[float, Field(ge=0, le=3600)] | None = None
    force: bool | None = None


@router.post("/flush_cache")
async def flush_cache_by_post(
    service: Served, body: Flush | None = None, timeout: Seconds = 0, force: bool = False
) -> Response:
    body = body or Flush()
    return await flush_cache(service, body.timeout or timeout, body.force or force)


@router.get("/flush_cache")
async def flush_cache(service: Served, timeout: Seconds = 0, force: bool = False) -> Response:
    """The engine could flush at any time, but SGLang's clients repeat this call to learn when it has run dry."""
    deadline = time.monotonic() + timeout
    async with service.health.without_probes():
        while not force and _is_busy(service.engine.stats()):
            if time.monotonic() >= deadline:
                raise StateError("the cache was not flushed, because requests are running: wait, or pass force=true")
            await asyncio.sleep(0.02)
        await in_thread(service.engine.flush_cache)
    return reply({"success": True, "message": "Cache flushed."})


def _is_busy(stats: EngineStats) -> bool:
    return bool(stats["running"] or (stats["waiting"] and not stats["paused"]))


class Resume(Body):
    tags: Unchecked[list[Literal["kv_cache", "weights", "cuda_graph"]] | None] = None


class Release(Resume):
    keep_weights: Unchecked[bool] = True


@router.post("/release_memory_occupation")
async def release_memory_occupation(service: Served, body: Release | None = None) -> Response:
    body = body or Release()
    async with service.health.without_probes():
        with service.metrics.timing("handover", "release"):
            freed = await in_thread(service.engine.release_memory_occupation, body.tags, body.keep_weights)
    return reply(None, headers={"X-Freed-Bytes": str(freed)})  # SGLang's body is null


@router.post("/resume_memory_occupation")
async def resume_memory_occupation(service: Served, body: Resume | None = None) -> Response:
    with service.metrics.timing("handover", "resume"):
        await in_thread(service.engine.resume_memory_occupation, body and body.tags)
    return reply(None)


@contextmanager
def _timed_awake(service: Service) -> Iterator[None]:
    with ExitStack() as block:
        with service.metrics.timing("handover", "resume"):
            block.enter_context(service.engine.awake())
        yield
        with service.metrics.timing("handover", "release"):
            block.close()


@router.post("/awake")
async def awake(service: Served) -> Response:
    """An `awake()` block that lasts until its hold is deleted or its connection ends. Clients' blocks nest."""
    return service.leases.open(_timed_awake(service))


@router.delete("/holds/{name}")
async def end_hold(name: str, service: Served) -> Response:
    await service.leases.close(name)
    return reply(None)


@router.get("/state_dict")
async def state_dict(service: Served) -> Response:
    return reply(service.engine.state_dict())


@router.put("/state_dict")
async def load_state_dict(body: dict[str, Any], service: Served) -> Response:
    service.engine.load_state_dict(body)
    return reply(None)
