"""Weight updates and versions."""

from typing import Literal

from fastapi import APIRouter, Response

from rollout import checks
from rollout.server.service import Served
from rollout.server.transport import Body, Route, Unchecked, in_thread, reply

router = APIRouter(route_class=Route)


class Update(Body):
    weight_version: Unchecked[str | int | None] = None
    abort_all_requests: bool = False
    in_flight: Unchecked[Literal["wait", "abort", "retract", "in_place"]] = "wait"
    flush_cache: bool = True  # changed weights empty the cache whatever this says

    @property
    def mode(self) -> str:
        return "abort" if self.abort_all_requests else self.in_flight


class UpdateFromDisk(Update):
    model_path: Unchecked[str]
    load_format: Unchecked[Literal["auto", "safetensors"] | None] = None


@router.post("/update_weights", name="update_weights")
@router.post("/update_weights_from_disk")
async def update_weights_from_disk(body: UpdateFromDisk, service: Served) -> Response:
    checks.choice("load_format", body.load_format or "auto", ("auto", "safetensors"))
    engine = service.engine
    with service.metrics.timing("sync", "disk"):
        version = await in_thread(
            engine.update_weights_from_disk, body.model_path, weight_version=body.weight_version, in_flight=body.mode
        )
    service.model_path, stats = body.model_path, engine.stats()
    paused = stats["running"] + stats["waiting"] if stats["paused"] else 0
    return reply({"success": True, "message": "Weights updated.", "num_paused_requests": paused, "version": version})


class UpdateVersion(Body):
    new_version: Unchecked[str | int]
    abort_all_requests: Unchecked[bool] = True


@router.post("/update_weight_version")
async def update_weight_version(body: UpdateVersion, service: Served) -> Response:
    version = await in_thread(service.engine.update_weight_version, body.new_version, body.abort_all_requests)
    return reply({"success": True, "message": "Version updated.", "new_version": body.new_version, "version": version})


@router.get("/weight_version", name="weight_version")
@router.get("/get_weight_version")
async def get_weight_version(service: Served) -> Response:
    return reply({"weight_version": service.engine.stats()["weight_label"]})


class WeightsByName(Body):
    name: Unchecked[str]
    truncate_size: Unchecked[int] = 100


@router.get("/get_weights_by_name", include_in_schema=False)  # with a body, as SGLang takes it
@router.post("/get_weights_by_name")
async def get_weights_by_name(body: WeightsByName, service: Served) -> Response:
    return reply(await in_thread(service.engine.get_weights_by_name, body.name, body.truncate_size))


@router.get("/weights_checksum")
async def weights_checksum(service: Served) -> Response:
    return reply({"checksum": await in_thread(service.engine.weights_checksum)})
