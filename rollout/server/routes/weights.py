"""Weight updates and versions."""

from typing import Any, Literal

import torch
from fastapi import APIRouter, Request, Response
from pydantic import model_validator

from rollout.api.engine import RolloutEngine
from rollout.common import checks
from rollout.server.bare_weights import as_checkpoint
from rollout.server.keys import Body
from rollout.server.service import Served, Service
from rollout.server.threads import in_thread
from rollout.server.transport import ListOf, Route, Unchecked, reply
from weight_sync.manifest import Bucket
from weight_sync.sglang.payloads import read_payload

_TRANSACTION_PATHS = ("/update_weights_from_tensor", "/update_weights_from_distributed")


class _UpdateRoute(Route):
    async def _read_json(self, request: Request) -> Request:
        """A call whose body is lost is a failed call, or `end_weight_update` would commit the others without it."""
        try:
            return await super()._read_json(request)
        except Exception as error:
            if self.path in _TRANSACTION_PATHS:
                request.app.state.service.engine.fail_weight_update(str(error) or repr(error))
            raise


router = APIRouter(route_class=_UpdateRoute)


class Update(Body):
    harmless = ("abort_all_request",)  # a slip that SGLang ignores too. It comes with generation paused

    weight_version: Unchecked[str | int | None] = None
    abort_all_requests: bool | None = False
    in_flight: Unchecked[Literal["wait", "abort", "retract", "in_place"]] = "wait"
    flush_cache: bool | None = True  # changed weights empty the cache whatever this says

    @property
    def mode(self) -> str:
        return "abort" if self.abort_all_requests else self.in_flight

    @model_validator(mode="after")
    def _check_mode(self) -> "Update":
        if self.abort_all_requests and self.in_flight not in ("wait", "abort"):
            raise ValueError("abort_all_requests cannot be combined with another in_flight")
        return self


class UpdateFromDisk(Update):
    model_path: Unchecked[str]
    load_format: Unchecked[Literal["auto", "safetensors"] | None] = None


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
    return _updated(version, num_paused_requests=paused)


class UpdateFromFolder(Update):
    weight_dir: str


@router.post("/update_weights")
async def update_weights(body: Unchecked[UpdateFromDisk | UpdateFromFolder], service: Served) -> Response:
    """Three servers have this path. It is SGLang's older name for the route above, and prime-rl sends `weight_dir`."""
    sent: Any = body
    keys = sent if isinstance(sent, dict) else {}
    if "update_info" in keys:
        raise ValueError("update_info is not supported, nor is the rest of vLLM's weight transfer; give model_path")
    if "weight_dir" not in keys:
        return await update_weights_from_disk(UpdateFromDisk.model_validate(sent), service)
    if "model_path" in keys:
        raise ValueError("give either model_path or weight_dir")
    with service.metrics.timing("sync", "disk"):
        return _updated(await in_thread(_update_from_folder, service, UpdateFromFolder.model_validate(sent)))


def _update_from_folder(service: Service, body: UpdateFromFolder) -> int:
    with as_checkpoint(body.weight_dir, service.settings) as folder:
        return service.engine.update_weights_from_disk(folder, weight_version=body.weight_version, in_flight=body.mode)


class UpdateFromTensor(Update):
    serialized_named_tensors: ListOf[str]
    load_format: Unchecked[Literal["flattened_bucket"] | None] = None


# This route and the one for groups check their own bodies, because a malformed call is a failed call too.
@router.post("/update_weights_from_tensor")
async def update_weights_from_tensor(body: Unchecked[UpdateFromTensor], service: Served) -> Response:
    with service.metrics.timing("sync", "tensor"):
        return _updated(await in_thread(_update_from_payload, service.engine, body))


def tensors_for(engine: RolloutEngine, payloads: list[str], load_format: str | None) -> Bucket:
    stats = engine.stats()
    return read_payload(payloads, load_format, torch.device(stats["device"]), stats["tp_size"])


def _update_from_payload(engine: RolloutEngine, sent: Any) -> int:
    """The sender frees its memory when it has the reply, so no view of it may outlive this call."""
    try:
        body = UpdateFromTensor.model_validate(sent)
        tensors = tensors_for(engine, body.serialized_named_tensors, body.load_format)
    except Exception as error:
        engine.fail_weight_update(str(error) or repr(error))
        raise
    if not tensors:  # slime sends empty buckets
        return engine.weight_version
    return engine.update_weights_from_tensor(tensors, weight_version=body.weight_version, in_flight=body.mode)


class Group(Body):
    group_name: Unchecked[str] = "weight_update_group"


class InitGroup(Group):
    master_address: Unchecked[str]
    master_port: Unchecked[int | str]
    rank_offset: Unchecked[int]
    world_size: Unchecked[int]
    backend: Unchecked[Literal["nccl", "gloo"]] = "nccl"


@router.post("/init_weights_update_group")
async def init_weights_update_group(body: InitGroup, service: Served) -> Response:
    if body.backend == "nccl":
        service.cumem.settle()
    await in_thread(service.engine.init_weights_update_group, **dict(body))
    return reply({"success": True, "message": "The group is joined."})


class UpdateFromDistributed(Update, Group):
    names: Unchecked[list[str]]
    dtypes: Unchecked[list[str]]
    shapes: Unchecked[list[list[int]]]
    load_format: Unchecked[Literal["flattened_bucket"] | None] = None


@router.post("/update_weights_from_distributed")
async def update_weights_from_distributed(body: Unchecked[UpdateFromDistributed], service: Served) -> Response:
    with service.metrics.timing("sync", "distributed"):
        return _updated(await in_thread(_update_from_group, service.engine, body))


def _update_from_group(engine: RolloutEngine, sent: Any) -> int:
    try:
        body = UpdateFromDistributed.model_validate(sent)
    except ValueError as error:
        name = sent.get("group_name", Group().group_name) if isinstance(sent, dict) else Group().group_name
        engine.fail_weight_update(str(error), name if isinstance(name, str) and name else None)
        raise
    return engine.update_weights_from_distributed(
        body.names,
        body.dtypes,
        body.shapes,
        body.group_name,
        load_format=body.load_format,
        weight_version=body.weight_version,
        in_flight=body.mode,
    )


@router.post("/destroy_weights_update_group")
async def destroy_weights_update_group(service: Served, body: Group | None = None) -> Response:
    await in_thread(service.engine.destroy_weights_update_group, (body or Group()).group_name)
    return reply({"success": True, "message": "The group is left."})


@router.post("/begin_weight_update")
async def begin_weight_update(service: Served, body: Body | None = None) -> Response:
    await in_thread(service.engine.begin_weight_update)
    return reply({"success": True, "message": "The update has begun."})


class EndUpdate(Body):
    weight_version: Unchecked[str | int | None] = None


@router.post("/end_weight_update")
async def end_weight_update(service: Served, body: EndUpdate | None = None) -> Response:
    return _updated(await in_thread(service.engine.end_weight_update, body and body.weight_version))


def _updated(version: int, **more: Any) -> Response:
    return reply({"success": True, "message": "Weights updated.", "version": version, **more})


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
