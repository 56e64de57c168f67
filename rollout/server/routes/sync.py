"""WeightSync's own routes. A link carries buckets for many pushes, and an update is one push; both are leases."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from rollout.server.errors import NotFoundError
from rollout.server.keys import Body
from rollout.server.leases import Lease
from rollout.server.service import Served, Service
from rollout.server.threads import in_thread, off_loop
from rollout.server.transport import ListOf, Route, Unchecked, reply
from weight_sync.manifest import Manifest
from weight_sync.receiver import MissingBaseError, Update
from weight_sync.transport import staging
from weight_sync.transport.broadcast import BroadcastGroup
from weight_sync.transport.receivers import BucketReceiver, IpcBucketReceiver, receive

router = APIRouter(prefix="/weight_sync", route_class=Route)

Seconds = Annotated[float, Field(gt=0, le=86400)]
_RECEIVERS = IpcBucketReceiver, BroadcastGroup
_GIVEN_UP = "the server has given up this push: it timed out, or a connection was lost"


def _device(service: Service) -> torch.device:
    return torch.device(service.engine.stats()["device"])


@router.get("")
async def describe(request: Request, service: Served) -> Response:
    stats = service.engine.stats()
    return reply(
        {
            "id": service.id,
            "dtype": stats["dtype"],
            "wide": stats["fp32_weights"],
            "tied": stats["tied_weights"],
            "gpu": staging.gpu_name(_device(service)),
            "machine": staging.machine_name(),
            "cumem": service.cumem.enabled,
            "links": service.leases.names(_RECEIVERS),
            "sender_address": request.client and request.client.host.removeprefix("::ffff:"),
        }
    )


class Handles(BaseModel):
    kind: Literal["cuda", "shared"]
    handle: str
    size: int = Field(lt=1 << 48)
    bell: str | None = None  # the name of the control socket


class Broadcast(BaseModel):
    kind: Literal["nccl", "gloo"]
    address: str
    port: int = Field(ge=1, le=65535)
    rank: int = Field(ge=1)
    size: int = Field(le=1 << 20)
    timeout: Seconds
    cumem: bool = True  # the sender's NCCL_CUMEM_ENABLE


class OpenLink(Body):
    link: Handles | Broadcast = Field(discriminator="kind")


@contextmanager
def _opened(link: Handles, device: torch.device) -> Iterator[IpcBucketReceiver]:
    with closing(IpcBucketReceiver(link.kind, link.handle, link.size, device, link.bell)) as receiver:
        yield receiver


@contextmanager
def _joined(link: Broadcast, group: BroadcastGroup) -> Iterator[BucketReceiver]:
    with closing(group):
        group.join((link.address, link.port), "weight_sync", link.rank, link.size)
        yield group


@router.post("/links")
async def open_link(body: OpenLink, service: Served) -> Response:
    link, device = body.link, _device(service)
    if isinstance(link, Handles):
        return service.leases.open(_opened(link, device), lambda receiver: {"bell": receiver.control is not None})
    if link.rank >= link.size:
        raise ValueError(f"a group of {link.size} has no rank {link.rank}")
    if link.kind == "nccl":
        service.cumem.settle(link.cumem)
    group = BroadcastGroup(link.kind, device, link.timeout)
    return service.leases.open(_joined(link, group), interrupt=group.close)


class OpenUpdate(Body):
    manifest: Unchecked[dict[str, Any]]
    in_flight: Unchecked[Literal["wait", "abort", "retract", "in_place"]] = "wait"
    timeout: Seconds = 600


@dataclass
class _Push:
    update: Update
    manifest: Manifest
    dtypes: staging.Dtypes
    seconds: float
    committed: bool = False
    broadcast: bool = False

    def load(self, receiver: BucketReceiver, slot: int, names: list[str]) -> None:
        self.broadcast = isinstance(receiver, BroadcastGroup)
        self.update.write(receive(receiver, slot, names, self.manifest, self.dtypes))


@contextmanager
def _push(service: Service, manifest: Manifest, in_flight: str, seconds: float) -> Iterator[_Push | None]:
    """None if the engine lacks the manifest's base."""
    engine, push = service.engine, None
    with ExitStack() as timing:
        timing.enter_context(service.metrics.timing("sync", "push"))
        with ExitStack() as stack:
            name = (manifest.adapter or {}).get("name")
            if name:
                service.lora_limits.check_manifest(manifest)
                stack.enter_context(service.lora_limits.loading(name))
            with suppress(MissingBaseError):
                update = stack.enter_context(engine.open_update(manifest, in_flight))
                push = _Push(update, manifest, staging.Dtypes.of(engine.stats()), seconds)
            yield push
        if push is None or not push.committed:
            timing.pop_all()
    if push is not None and push.broadcast:
        torch.cuda.empty_cache()  # the buffers that were received into


@router.post("/updates")
async def open_update(body: OpenUpdate, service: Served) -> Response:
    def opened(push: _Push | None) -> dict[str, Any]:
        return {"base_missing": push is None, "version": service.engine.weight_version}

    manifest = await off_loop(Manifest.from_json, body.manifest)
    push = _push(service, manifest, body.in_flight, body.timeout)
    return service.leases.open(push, opened, body.timeout)


def _find(service: Service, name: str, kind: Any) -> Lease:
    try:
        return service.leases.find(name, kind)
    except NotFoundError:  # which the sender would take for a bad argument
        raise ConnectionError(_GIVEN_UP) from None


class Load(Body):
    link: str
    slot: Literal[0, 1]
    names: ListOf[str]


@router.post("/updates/{name}/buckets")
async def load_bucket(name: str, body: Load, service: Served) -> Response:
    """The reply means that the bucket has been copied."""
    lease = _find(service, name, _Push)
    receiver = _find(service, body.link, _RECEIVERS).value
    await lease.run(lease.value.load, receiver, body.slot, body.names)
    return reply(None)


class Answer(Body):
    link: str


@router.post("/updates/{name}/bell")
async def serve_control_socket(name: str, body: Answer, service: Served) -> Response:
    """Load the buckets that the link's control socket announces. The reply means that the last has been copied."""
    lease = _find(service, name, _Push)
    receiver = _find(service, body.link, IpcBucketReceiver).value
    try:
        await lease.run(receiver.answer, partial(lease.value.load, receiver), lease.value.seconds)
    except Exception as error:
        with suppress(NotFoundError):  # a sender that has stalled must not get its patience a second time
            await service.leases.close(name)
        if isinstance(error, TimeoutError | ConnectionError):
            raise ConnectionError(_GIVEN_UP) from None
        raise
    return reply(None)


class Commit(Body):
    version: Unchecked[str | int | None] = None


@router.post("/updates/{name}/commit")
async def commit(name: str, body: Commit, service: Served) -> Response:
    lease = _find(service, name, _Push)
    version = await lease.run(lease.value.update.commit, body.version)
    lease.value.committed = True
    with suppress(NotFoundError):  # it has ended meanwhile, and the commit stands
        await service.leases.close(name)
    return reply({"version": version})


class Failure(Body):
    reason: Unchecked[str]
    group_name: Unchecked[str | None] = None


@router.post("/failures")
async def report_failure(body: Failure, service: Served) -> Response:
    """Of a call that a client has refused itself."""
    await in_thread(service.engine.fail_weight_update, body.reason, body.group_name)
    return reply(None)
