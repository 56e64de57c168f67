"""The engine's calls that give `Rollouts`: whole, group by group, and continued."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.results import Rollouts
from rollout.server.returned import Returned
from rollout.server.routes.generation import Prompt
from rollout.server.service import Served, Service, check_template_options
from rollout.server.transport import Body, EventStream, Route, Unchecked, reply, while_connected
from rollout.server.wire import Remainder, to_wire

router = APIRouter(route_class=Route)


class Rollout(Body):
    prompts: Unchecked[list[Prompt]]
    n: Unchecked[int] = 1
    sampling: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        raise ValueError(f"unknown key {key!r}; the options of rollout() belong in sampling")


@router.post("/rollout")
async def rollout(body: Rollout, request: Request, service: Served) -> Response:
    batch = await while_connected(request.receive, _call(service.engine.async_rollout, body, service))
    return reply(_to_wire(batch, service))


@router.post("/iter_rollouts")
async def iter_rollouts(body: Rollout, service: Served) -> Response:
    async def events(groups: AsyncGenerator[Rollouts, None]) -> AsyncGenerator[dict[str, Any], None]:
        async with aclosing(groups):
            async for group in groups:
                yield _to_wire(group, service)

    return EventStream(events(await _call(service.engine.async_iter_rollouts, body, service)))


async def _call(method: Callable[..., Awaitable[Any]], body: Rollout, service: Service) -> Any:
    if misplaced := body.sampling.keys() & {"self", "prompts", "n"}:
        raise ValueError(f"{min(misplaced)} cannot be given in sampling")
    check_template_options(body.sampling.get("chat_template_kwargs"))
    service.admit(len(body.prompts) if isinstance(body.prompts, list) else 0, [{"n": body.n}, body.sampling])
    return await method(body.prompts, body.n, **service.with_processors(body.sampling))


class ContinueRollout(Body):
    batch: Returned
    finish_groups: Unchecked[int | None] = None
    rid: Unchecked[str | None] = None

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        raise ValueError(f"unknown key {key!r}; the keys are batch, finish_groups and rid")


@router.post("/continue_rollout")
async def continue_rollout(body: ContinueRollout, request: Request, service: Served) -> Response:
    batch = body.batch.admit(service)
    going_on = service.engine.async_continue_rollout(batch, finish_groups=body.finish_groups, rid=body.rid)
    return reply(_to_wire(await while_connected(request.receive, going_on), service))


def _to_wire(batch: Rollouts, service: Service) -> dict[str, Any]:
    def pack(remainder: Remainder) -> Remainder:
        if "sampling" not in remainder:
            return remainder
        # As text, because a reply has null for an infinity, such as a `logit_bias` that rules a token out.
        return {**remainder, "sampling": json.dumps(remainder["sampling"], default=service.processor_name)}

    return to_wire(batch, pack)
