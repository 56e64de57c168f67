"""The version and the world size."""

from fastapi import APIRouter, Response

from rollout.server.service import Served
from rollout.server.transport import Route, reply
from rollout.version import __version__

router = APIRouter(route_class=Route)

# Clients compare it with vLLM's releases, to learn what they may ask. This is the first with `sampling_mask`: below
# it, TRL trains on a biased importance ratio.
_PROTOCOL_VERSION = "0.28.0"


@router.get("/version")
async def version() -> Response:
    return reply({"version": f"{_PROTOCOL_VERSION}+rollout.{__version__}"})


@router.get("/get_world_size")
async def get_world_size(service: Served, include_dp: bool = True) -> Response:
    stats = service.engine.stats()
    return reply({"world_size": stats["tp_size"] * (stats["dp_size"] if include_dp else 1)})
