"""The routes that slime calls around its weight updates."""

from typing import Literal

from fastapi import APIRouter, Response

from rollout.errors import StateError
from rollout.server.keys import Body
from rollout.server.routes import control
from rollout.server.service import Served
from rollout.server.startup import open_first_checkpoint
from rollout.server.threads import in_thread
from rollout.server.transport import Route, reply

router = APIRouter(route_class=Route)


class CheckWeights(Body):
    action: Literal["snapshot", "reset_tensors", "compare"]


@router.post("/weights_checker")
async def weights_checker(body: CheckWeights, service: Served) -> Response:
    """Proves that an update restores every weight. SGLang resets them to noise; here they are discarded."""
    if body.action == "snapshot":
        service.weights_snapshot = await in_thread(service.engine.weights_checksum)
    elif body.action == "reset_tensors":
        await control.release_memory_occupation(service, control.Release(tags=["weights"], keep_weights=False))
    elif service.weights_snapshot is None:
        raise StateError("there is nothing to compare with: first call this route with the action 'snapshot'")
    elif await in_thread(service.engine.weights_checksum) != service.weights_snapshot:
        raise ValueError("the weights differ from those of the snapshot")
    return reply({"success": True, "message": ""})


class PostProcess(Body):
    restore_weights_before_load: bool = False
    post_process_quantization: bool = False


@router.post("/post_process_weights")
async def post_process_weights(body: PostProcess, service: Served) -> Response:
    """SGLang unpacks its matrices before an update, and repacks them after. Here each is stored as it arrives."""
    if body.restore_weights_before_load:
        method = await in_thread(lambda: open_first_checkpoint(service.settings).quant_method)
        if method is not None:  # the sender is about to send that format, and is better stopped before it begins
            raise ValueError(
                f"restore_weights_before_load is not supported: updates cannot come packed by {method}. "
                "Train from an unquantised checkpoint"
            )
    return reply({"success": True, "message": "The weights need no processing."})
