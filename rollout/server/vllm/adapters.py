"""vLLM's routes that load and unload LoRA adapters."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from rollout.server.errors import NotFoundError
from rollout.server.keys import OwnBody
from rollout.server.routes.adapters import AdapterFromDisk, load_from_disk
from rollout.server.service import Served
from rollout.server.threads import in_thread
from rollout.server.transport import Route

router = APIRouter(prefix="/v1", route_class=Route)


class LoadLoraAdapter(OwnBody):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # the engine tells fused experts by the adapter's own tensors


@router.post("/load_lora_adapter", name="load_lora_adapter_v1")
async def load_lora_adapter(body: LoadLoraAdapter, service: Served) -> Response:
    name = body.lora_name
    if name in service.model_names:  # `model` would select the base
        raise ValueError(f"lora_name {name!r} is a name of the served model; choose another")
    if name in service.engine.stats()["adapters"] and not body.load_inplace:
        raise ValueError(f"the adapter {name!r} is already loaded: unload it, or replace it with load_inplace")
    load = AdapterFromDisk(lora_name=name, lora_path=body.lora_path, in_flight="in_place")
    await in_thread(load_from_disk, service, load)
    return PlainTextResponse("The adapter is loaded.")


class UnloadLoraAdapter(OwnBody):
    lora_name: str


@router.post("/unload_lora_adapter", name="unload_lora_adapter_v1")
async def unload_lora_adapter(body: UnloadLoraAdapter, service: Served) -> Response:
    if body.lora_name not in service.engine.stats()["adapters"]:
        raise NotFoundError(f"there is no adapter {body.lora_name!r:.80}")
    await in_thread(service.engine.unload_lora_adapter, body.lora_name)
    return PlainTextResponse("The adapter is unloaded.")
