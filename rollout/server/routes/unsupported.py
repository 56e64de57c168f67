"""Routes of SGLang, slime, vLLM and prime-rl whose effect this server does not have.

Each is refused with what to do instead. A 404 would send some clients on without it, and has others advise a flag of
another server.
"""

from fastapi import APIRouter, Request, Response

from rollout.server.transport import Route

router = APIRouter(route_class=Route)

_PROFILE = "the server has no profiler; see /metrics, or run it under Nsight Systems"
_TRANSFER = "send weights with WeightSync, or through a folder, or load an adapter"

_INSTEAD = {
    "/pull_weights": (
        "the server writes to no folder that a request names. Run slime with --update-weight-mode full, "
        "and without --update-weight-local-checkpoint-dir"
    ),
    "/start_profile": _PROFILE,
    "/stop_profile": _PROFILE,
    "/init_weight_transfer_engine": _TRANSFER,
    "/start_weight_update": _TRANSFER,
    "/finish_weight_update": _TRANSFER,
    "/init_broadcaster": "use prime-rl's filesystem broadcast",
    "/collective_rpc": "the server runs no method that a request names",
    "/v1/chat/completions/render": "send media to /generate or /v1/chat/completions",
}


async def _refuse(request: Request) -> Response:
    path = request.scope["route"].path
    raise ValueError(f"{path} is not supported: {_INSTEAD[path]}")


for _path in _INSTEAD:
    router.add_api_route(_path, _refuse, methods=["POST"], include_in_schema=False)
