"""The engine's calls that give `Rollouts`: whole, group by group, and continued."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response

from rollout.protocol.rollouts_json import Remainder, to_wire
from rollout.results import Rollouts
from rollout.server.keys import OwnBody
from rollout.server.reply_size import count_tokens
from rollout.server.returned import Returned
from rollout.server.routes.generation import Prompt
from rollout.server.service import Served, Service, check_call_options
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, EventStream, Unchecked, reply

router = APIRouter(route_class=CancellableRoute)

_FEW_ROWS, _FEW_TOKENS = 64, 8192  # whose texts take milliseconds to decode


class Rollout(OwnBody):
    hint = "the options of rollout() belong in sampling"

    prompts: Unchecked[list[Prompt]]
    n: Unchecked[int] = 1
    sampling: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)


@router.post("/rollout")
async def rollout(body: Rollout, service: Served) -> Response:
    batch = await _call(service.engine.async_rollout, body, service)
    return reply(await _to_wire(batch, service))


@router.post("/iter_rollouts")
async def iter_rollouts(body: Rollout, service: Served) -> Response:
    async def events(groups: AsyncGenerator[Rollouts, None]) -> AsyncGenerator[dict[str, Any], None]:
        async with aclosing(groups):
            async for group in groups:
                yield await _to_wire(group, service)

    return EventStream(events(await _call(service.engine.async_iter_rollouts, body, service)))


async def _call(method: Callable[..., Awaitable[Any]], body: Rollout, service: Service) -> Any:
    check_call_options("sampling", body.sampling, "prompts", "n")
    prompts = body.prompts if isinstance(body.prompts, list) else []

    def measure() -> tuple[int, dict[str, Any]]:
        options = [{"n": body.n, "rows_have_prompts": True}, body.sampling]
        return service.measure(len(prompts), options, count_tokens(prompts)), service.with_processors(body.sampling)

    samples, sampling = await off_loop(measure)
    with service.admit(samples):
        return await method(body.prompts, body.n, **sampling)


class ContinueRollout(OwnBody):
    batch: Returned
    finish_groups: Unchecked[int | None] = None
    rid: Unchecked[str | None] = None


@router.post("/continue_rollout")
async def continue_rollout(body: ContinueRollout, service: Served) -> Response:
    batch = await off_loop(body.batch.checked, service, large=True)
    with service.admit(len(batch)):
        batch = await service.engine.async_continue_rollout(batch, finish_groups=body.finish_groups, rid=body.rid)
    return reply(await _to_wire(batch, service))


async def _to_wire(batch: Rollouts, service: Service) -> dict[str, Any]:
    def pack(remainder: Remainder) -> Remainder:
        if "sampling" not in remainder:
            return remainder
        # As text, because a reply has null for an infinity, such as a `logit_bias` that rules a token out.
        return {**remainder, "sampling": json.dumps(remainder["sampling"], default=service.processor_name)}

    has_details = batch.top_logprobs or batch.token_ids_logprobs or batch.routed_experts
    large = bool(has_details) or len(batch) > _FEW_ROWS or sum(map(len, batch.completion_ids)) > _FEW_TOKENS
    return await off_loop(to_wire, batch, pack, large=large)
