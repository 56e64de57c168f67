"""SGLang's routes that load and unload LoRA adapters."""

from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, Response

from rollout.server.errors import describe
from rollout.server.keys import Body
from rollout.server.routes.weights import tensors_for
from rollout.server.service import Served, Service
from rollout.server.threads import in_thread
from rollout.server.transport import ListOf, Route, Unchecked, reply
from rollout.weights.update import gather_tensors

router = APIRouter(route_class=Route)


class Adapter(Body):
    harmless = ("lora_id", "upsert", "lora_path", "pinned")  # the name says which, and a load always replaces it

    lora_name: Unchecked[str]


class LoadAdapter(Adapter):
    in_flight: Unchecked[Literal["wait", "abort", "retract", "in_place"]] = "wait"
    pinned: bool | None = False
    check_base: Unchecked[bool] = True


class AdapterFromDisk(LoadAdapter):
    lora_path: Unchecked[str]


@router.post("/load_lora_adapter")
async def load_lora_adapter(body: AdapterFromDisk, service: Served) -> Response:
    return await _change(service, load_from_disk, service, body)


def load_from_disk(service: Service, body: AdapterFromDisk) -> None:
    service.lora_limits.check_folder(body.lora_path)
    with service.lora_limits.loading(body.lora_name, bool(body.pinned)):
        service.engine.load_lora_adapter(
            body.lora_name, body.lora_path, in_flight=body.in_flight, check_base=body.check_base
        )


class AdapterFromTensors(LoadAdapter):
    config_dict: Unchecked[dict[str, Any]]
    serialized_named_tensors: ListOf[str] | None = None
    serialized_tensors: str | ListOf[str] | None = None  # its older name
    load_format: Unchecked[Literal["flattened_bucket"] | None] = None

    def payloads(self) -> list[str]:
        if (self.serialized_named_tensors is None) == (self.serialized_tensors is None):
            raise ValueError("give either serialized_named_tensors or serialized_tensors")
        given = self.serialized_named_tensors or self.serialized_tensors or []
        return [given] if isinstance(given, str) else given


@router.post("/load_lora_adapter_from_tensors")
async def load_lora_adapter_from_tensors(body: AdapterFromTensors, service: Served) -> Response:
    return await _change(service, _load_from_payload, service, body)


def _load_from_payload(service: Service, body: AdapterFromTensors) -> None:
    """The sender frees its memory when it has the reply, so no view of it may outlive this call."""
    service.lora_limits.check_config(body.config_dict)
    tensors = dict(gather_tensors(tensors_for(service.engine, body.payloads(), body.load_format)))
    with service.lora_limits.loading(body.lora_name, bool(body.pinned)):
        service.engine.load_lora_adapter_from_tensors(
            body.lora_name, tensors, body.config_dict, in_flight=body.in_flight, check_base=body.check_base
        )


@router.post("/unload_lora_adapter")
async def unload_lora_adapter(body: Adapter, service: Served) -> Response:
    return await _change(service, service.engine.unload_lora_adapter, body.lora_name)


async def _change(service: Service, work: Callable[..., None], *args: Any) -> Response:
    status, outcome = 200, dict[str, Any](success=True, message="")
    try:
        await in_thread(work, *args)
    except Exception as error:
        status, outcome = describe(error)
    loaded = {name: name for name in service.engine.stats()["adapters"]}  # each with a request's `lora_path` for it
    return reply({**outcome, "error_message": outcome["message"], "loaded_adapters": loaded}, status)
