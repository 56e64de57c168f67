"""SGLang's /generate, and the engine's own calls for logprobs and token ids."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from rollout import checks
from rollout.calls.generate import Reply, is_given
from rollout.params import OPTION_NAMES
from rollout.server.service import Served, check_template_options
from rollout.server.transport import Body, EventStream, Route, Unchecked, reply, while_connected
from rollout.text.parts import may_hold_images

router = APIRouter(route_class=Route)

Ids = list[int]
Prompt = str | Ids | list[dict[str, Any]]
Images = str | list[str | list[str] | None] | None

_REFUSED = (
    "audio_data", "video_data", "input_embeds", "positional_embed_overrides", "lora_id", "session_params",
    "structural_tag",
)  # fmt: skip


def refuse_if_asked(key: str, value: Any, *others: str) -> bool:
    """Unknown keys are ignored, but not those that ask for another result. Whether this is such a key."""
    refused = key in (*_REFUSED, *others) or key.startswith("return_")  # each release of SGLang has more of these
    if refused and is_given(value):
        hint = ": the engine reads only text and images" if key in ("audio_data", "video_data") else ""
        raise ValueError(f"{key} is not supported{hint}")
    return refused


class Generate(Body):
    text: Unchecked[str | list[str] | None] = None
    input_ids: Unchecked[Ids | list[Ids] | None] = None
    sampling_params: Unchecked[dict[str, Any] | list[dict[str, Any]] | None] = None
    rid: Unchecked[str | list[str] | None] = None
    return_logprob: Unchecked[bool | list[bool] | None] = None
    logprob_start_len: Unchecked[int | Ids | None] = None
    top_logprobs_num: Unchecked[int | Ids | None] = None
    token_ids_logprob: Unchecked[Ids | list[Ids] | None] = None
    return_text_in_logprobs: Unchecked[bool | None] = None
    custom_logit_processor: Unchecked[str | list[str | None] | None] = None
    image_data: Unchecked[Images] = None
    lora_path: Unchecked[str | list[str | None] | None] = None
    lora_request: Unchecked[list[str] | None] = None
    return_routed_experts: Unchecked[bool | list[bool] | None] = None
    stream: Unchecked[bool | None] = None
    incremental: Unchecked[bool | None] = None
    coalesce: Unchecked[bool | None] = None

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        if key in OPTION_NAMES and is_given(value):
            raise ValueError(f"{key} belongs in sampling_params")
        return refuse_if_asked(key, value)


@router.put("/generate", name="generate_by_put")
@router.post("/generate")
async def generate(body: Generate, request: Request, service: Served) -> Response:
    options = {name: getattr(body, name) for name in Generate.model_fields}
    text, ids, sampling = (options.pop(name) for name in ("text", "input_ids", "sampling_params"))
    stream = checks.flag("stream", options.pop("stream") or False)
    if (text is None) == (ids is None):
        raise ValueError("give either text or input_ids")
    if is_given(named := options.pop("lora_request")):  # LLaMA-Factory's way to say it
        if is_given(body.lora_path):
            raise ValueError("lora_request and lora_path are the same option; give one")
        options["lora_path"] = checks.listing("lora_request", named, 1)[0]
    elif not is_given(body.lora_path):
        options["lora_path"] = None
    if body.incremental is None:
        options["incremental"] = service.settings.incremental_streaming_output
    if body.coalesce is None:
        options["coalesce"] = True
    if not body.return_logprob and body.logprob_start_len == 0:  # the default of SGLang's older clients
        options["logprob_start_len"] = None

    given = ids if text is None else text
    batched = isinstance(given, list) and (text is not None or any(isinstance(entry, list) for entry in given[:1]))
    each = sampling if isinstance(sampling, list) else [sampling]
    packing = any([_ask_for_top_p_ids(entry) for entry in each])  # noqa: C419 (each entry is rewritten)

    async def draw() -> Any:
        service.admit(len(given) if batched else 1, [options, *each])
        return await service.engine.async_generate(
            text, service.with_processors(sampling), ids, stream=stream, **service.with_processors(options)
        )

    if stream:
        return EventStream(_for_slime(await draw(), packing))
    result = await while_connected(request.receive, draw())
    for entry in (result if isinstance(result, list) else [result]) if packing else ():
        _pack_top_p_ids(entry)
    return reply(result)


def _ask_for_top_p_ids(sampling: Any) -> bool:
    """slime replays top-p in training. It wants each token's candidates, and logprobs that are normalised over them."""
    custom = sampling.get("custom_params") if isinstance(sampling, dict) else None
    if not isinstance(custom, dict):
        return False
    if custom.pop("return_top_p_log_probs", None):
        raise ValueError("custom_params.return_top_p_log_probs is not supported")
    if not custom.pop("return_top_p_token_ids", None):
        return False
    sampling["return_candidates"] = True
    sampling["logprob_mode"] = sampling.get("logprob_mode") or "sampled"
    return True


def _pack_top_p_ids(result: Reply) -> Reply:
    meta = result["meta_info"]
    if (candidates := meta.pop("output_token_candidates", None)) is not None:
        columns = {"ids": chain.from_iterable(candidates), "offsets": accumulate(map(len, candidates), initial=0)}
        for name, values in columns.items():
            meta[f"top_p_token_{name}"] = base64.b64encode(np.fromiter(values, "<i4").tobytes()).decode()
    return result


async def _for_slime(chunks: AsyncGenerator[Reply, None], packing: bool) -> AsyncGenerator[Reply, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            if "output_token_logprobs" in (meta := chunk["meta_info"]):  # by this it tells deltas from wholes
                meta["output_token_logprobs_length"] = meta["completion_tokens"]
            yield _pack_top_p_ids(chunk) if packing else chunk


class Logprobs(Body):
    prompt_ids: Unchecked[list[Ids]]
    completion_ids: Unchecked[list[Ids]]
    temperature: Unchecked[float] = 1.0
    lora_path: Unchecked[str | list[str | None] | None] = None
    image_data: Unchecked[Images] = None

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        return refuse_if_asked(key, value, "lora_request")


@router.post("/logprobs")
async def logprobs(body: Logprobs, request: Request, service: Served) -> Response:
    async def score() -> list[list[float]]:
        service.admit(len(body.prompt_ids) if isinstance(body.prompt_ids, list) else 0)
        return await service.engine.async_logprobs(
            body.prompt_ids, body.completion_ids, body.temperature, lora_path=body.lora_path, image_data=body.image_data
        )

    return reply(await while_connected(request.receive, score()))


class Tokenize(Body):
    prompt: Unchecked[Prompt]
    tools: Unchecked[list[dict[str, Any]] | None] = None
    chat_template_kwargs: Unchecked[dict[str, Any] | None] = None
    image_data: Unchecked[Images] = None
    model: str | None = None

    @classmethod
    def check_unknown(cls, key: str, value: Any) -> bool:
        if (key, value) != ("add_special_tokens", True):
            raise ValueError(f"{key} is not supported")
        return True


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Response:
    service.choose_adapter(body.model)
    check_template_options(body.chat_template_kwargs)
    options = {name: getattr(body, name) for name in ("tools", "chat_template_kwargs", "image_data")}
    read = partial(service.engine.tokenize, body.prompt, **options)
    ids = await asyncio.to_thread(read) if may_hold_images([body.prompt], body.image_data) else read()
    return reply({"tokens": ids, "count": len(ids), "max_model_len": service.engine.stats()["context_length"]})
