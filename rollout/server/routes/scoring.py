"""SGLang's routes for rewards and embeddings, and the engine's own two calls."""

import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Response

from rollout.api.generate import media_by_prompt
from rollout.common import checks
from rollout.common.modalities import MEDIA_ARGUMENTS
from rollout.server.keys import Body, OwnBody
from rollout.server.pooling import Task, pool
from rollout.server.routes.generation import Clips, Ids, Images, Prompt
from rollout.server.service import Served, Service, check_call_options
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, Unchecked, reply

router = APIRouter(route_class=CancellableRoute)

Chat = list[dict[str, Any]]
_FORMS = {"text": (str, "a string"), "input_ids": (int, "a list of token ids"), "conv": (dict, "a list of messages")}


class Embed(Body):
    harmless = ("sampling_params",)  # SGLang has it for its own use

    text: Unchecked[str | list[str] | None] = None
    input_ids: Unchecked[Ids | list[Ids] | None] = None
    conv: Unchecked[Chat | list[Chat] | None] = None
    image_data: Unchecked[Images] = None
    video_data: Unchecked[Clips] = None
    audio_data: Unchecked[Clips] = None
    lora_path: Unchecked[str | list[str | None] | None] = None
    dimensions: Unchecked[int | None] = None
    rid: Unchecked[str | list[str] | None] = None
    model: Unchecked[str | None] = None

    def prompts(self) -> tuple[bool, list[Any]]:
        """Whether it is a batch, and its prompts."""
        names = [name for name in _FORMS if getattr(self, name) is not None]
        if len(names) != 1:
            raise ValueError("give one of text, input_ids and conv")
        given, (kind, what) = getattr(self, names[0]), _FORMS[names[0]]

        def is_prompt(value: Any) -> bool:
            if kind is str:
                return isinstance(value, str)
            return isinstance(value, list) and all(type(item) is kind for item in value)

        if is_prompt(given):
            return False, [given]
        if not (isinstance(given, list) and all(map(is_prompt, given))):
            raise ValueError(f"{names[0]} must be {what}, or a list of those")
        return True, given


@router.put("/encode", name="encode_by_put")
@router.post("/encode")
async def encode(body: Embed, service: Served) -> Response:
    return await _answer("encode", body, service)


@router.put("/judge", name="judge_by_put")
@router.post("/judge", name="judge")
@router.put("/classify", name="classify_by_put")
@router.post("/classify")
async def classify(body: Embed, service: Served) -> Response:
    return await _answer("score", body, service)


async def _answer(task: Task, body: Embed, service: Service) -> Response:
    started = time.monotonic()
    batched, prompts = await off_loop(body.prompts)
    adapter = service.adapter_of_routed_request(body.model, body.lora_path)
    own = await off_loop(media_by_prompt, dict(body), batched, len(prompts))
    media = {MEDIA_ARGUMENTS[kind]: [each[kind] for each in own] for kind in set().union(*own)}
    rows, counts = await pool(service, task, prompts, body.dimensions, rid=body.rid, lora_path=adapter, **media)

    rids = checks.each("rid", body.rid, len(prompts))
    if batched and isinstance(body.rid, str):
        rids = [f"{body.rid}_{index}" for index in range(len(prompts))]
    shared = {
        "finish_reason": {"type": "length", "length": 0},
        "weight_version": service.engine.stats()["weight_label"],
        "e2e_latency": time.monotonic() - started,
    }

    def describe(row: list[float], count: int, rid: str | None) -> dict[str, Any]:
        return {"embedding": row, "meta_info": {"id": rid or uuid.uuid4().hex, "prompt_tokens": count, **shared}}

    replies = await off_loop(lambda: [*map(describe, rows, counts, rids)])
    return reply(replies if batched else replies[0])


class Pool(OwnBody):
    hint = "the options of score() and encode() belong in options"

    prompts: Unchecked[list[Prompt]]
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)


@router.post("/score")
async def score(body: Pool, service: Served) -> Response:
    return await _call(service.engine.async_score, body, service)


@router.post("/embed")
async def embed(body: Pool, service: Served) -> Response:
    return await _call(service.engine.async_encode, body, service)


async def _call(method: Callable[..., Awaitable[Any]], body: Pool, service: Service) -> Response:
    check_call_options("options", body.options, "prompts")
    count = len(body.prompts) if isinstance(body.prompts, list) else 0
    samples = await off_loop(service.measure, count, [{"pooled": True, "lora_path": body.options.get("lora_path")}])
    with service.admit(samples):
        return reply(await method(body.prompts, **body.options))
