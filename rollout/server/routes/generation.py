"""SGLang's /generate, and the engine's own call for logprobs."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
from fastapi import APIRouter, Response

from rollout.api.generate import Reply, is_given
from rollout.common import checks
from rollout.server.keys import Body, OwnBody, join_salts
from rollout.server.reply_size import count_tokens
from rollout.server.service import Served, Service
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, EventStream, Unchecked, reply

router = APIRouter(route_class=CancellableRoute)

Ids = list[int]
Prompt = str | Ids | list[dict[str, Any]]
Images = str | list[str | list[str] | None] | None
Clip = str | dict[str, Any]  # a video or audio, with its options if it is a dict
Clips = Clip | list[Clip | list[Clip] | None] | None

_DEFAULT_BUDGET = {"max_new_tokens": 128}
_NOT_OPTIONS = {"text", "input_ids", "sampling_params", "lora_request", "extra_key", "model"}  # of the engine's call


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
    return_weight_versions: Unchecked[bool | None] = None
    return_ranks: Unchecked[bool | None] = None
    custom_logit_processor: Unchecked[str | list[str | None] | None] = None
    image_data: Unchecked[Images] = None
    video_data: Unchecked[Clips] = None
    audio_data: Unchecked[Clips] = None
    lora_path: Unchecked[str | list[str | None] | None] = None
    lora_request: Unchecked[list[str] | None] = None
    return_routed_experts: Unchecked[bool | list[bool] | None] = None
    stream: Unchecked[bool | None] = None
    incremental: Unchecked[bool | None] = None
    coalesce: Unchecked[bool | None] = None
    routed_experts_start_len: Unchecked[int | Ids | None] = None
    cache_salt: Unchecked[str | list[str | None] | None] = None
    extra_key: Unchecked[str | list[str | None] | None] = None
    model: Unchecked[str | None] = None


@router.put("/generate", name="generate_by_put")
@router.post("/generate")
async def generate(body: Generate, service: Served) -> Response:
    call = await off_loop(_Call, body, service)
    with service.admit(call.samples):
        result: Any = await service.engine.async_generate(body.text, call.sampling, body.input_ids, **call.options)
    if call.options["stream"]:
        return EventStream(_for_slime(result, call.packing))
    if call.packing:
        await off_loop(list, map(_pack_top_p_ids, result if isinstance(result, list) else [result]), large=True)
    return reply(result)


class _Call:
    """A body as the engine's arguments, within the server's limits."""

    def __init__(self, body: Generate, service: Service) -> None:
        if (body.text is None) == (body.input_ids is None):
            raise ValueError("give either text or input_ids")
        given = body.input_ids if body.text is None else body.text
        batched = isinstance(given, list) and (body.text is not None or any(type(each) is list for each in given[:1]))
        prompts: Any = given if batched else [given]
        service.settings.limits.check("max_batch_size", len(prompts))

        options = {name: value for name, value in body if name not in _NOT_OPTIONS}
        options["stream"] = checks.flag("stream", body.stream or False)
        options["lora_path"] = _adapter(body, service)
        options["cache_salt"] = _salt(body, len(prompts))
        if body.incremental is None:
            options["incremental"] = service.settings.incremental_streaming_output
        if body.coalesce is None:
            options["coalesce"] = True
        if not body.return_logprob and body.logprob_start_len == 0:  # the default of SGLang's older clients
            options["logprob_start_len"] = None

        each = body.sampling_params if isinstance(body.sampling_params, list) else [body.sampling_params]
        asked = [_ask_for_top_p_ids(entry) for entry in each]  # which rewrites them
        self.packing = any(asked)
        budgets = [{**_DEFAULT_BUDGET, **entry} if isinstance(entry, dict) else _DEFAULT_BUDGET for entry in each]
        self.samples = service.measure(len(prompts), [options, *budgets], count_tokens(prompts))
        self.sampling = service.with_processors(body.sampling_params)
        self.options = service.with_processors({name: value for name, value in options.items() if value is not None})


def _adapter(body: Generate, service: Service) -> Any:
    chosen: Any = body.lora_path if is_given(body.lora_path) else None
    if is_given(body.lora_request):  # LLaMA-Factory's way to say it
        if chosen is not None:
            raise ValueError("lora_request and lora_path are the same option; give one")
        chosen = checks.listing("lora_request", body.lora_request, 1)[0]
    return service.adapter_of_routed_request(body.model, chosen)


def _salt(body: Generate, prompts: int) -> Any:
    if not (is_given(body.cache_salt) or is_given(body.extra_key)):
        return None
    salts, keys = (checks.each(name, getattr(body, name), prompts) for name in ("cache_salt", "extra_key"))
    for name, values in (("cache_salt", salts), ("extra_key", keys)):
        for value in values:
            if value not in (None, ""):
                checks.string(name, value)
    return [*map(cache(join_salts), salts, keys)]  # one that all prompts share may be long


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
    candidates = meta.pop("output_token_candidates", None)
    if candidates is not None:
        columns = {"ids": chain.from_iterable(candidates), "offsets": accumulate(map(len, candidates), initial=0)}
        for name, values in columns.items():
            meta[f"top_p_token_{name}"] = base64.b64encode(np.fromiter(values, "<i4").tobytes()).decode()
    return result


async def _for_slime(chunks: AsyncGenerator[Reply, None], packing: bool) -> AsyncGenerator[Reply, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            meta = chunk["meta_info"]
            if "output_token_logprobs" in meta:  # by this it tells deltas from wholes
                meta["output_token_logprobs_length"] = meta["completion_tokens"]
            yield _pack_top_p_ids(chunk) if packing else chunk


class Logprobs(OwnBody):
    prompt_ids: Unchecked[list[Ids]]
    completion_ids: Unchecked[list[Ids]]
    temperature: Unchecked[float] = 1.0
    lora_path: Unchecked[str | list[str | None] | None] = None
    image_data: Unchecked[Images] = None
    video_data: Unchecked[Clips] = None
    audio_data: Unchecked[Clips] = None
    top_logprobs_num: Unchecked[int] = 0


@router.post("/logprobs")
async def logprobs(body: Logprobs, service: Served) -> Response:
    count = len(body.prompt_ids) if isinstance(body.prompt_ids, list) else 0
    completions = body.completion_ids if isinstance(body.completion_ids, list) else ()
    tokens = sum(len(ids) for ids in completions if isinstance(ids, list)) if body.top_logprobs_num else 0
    # The completions count as scored prompts.
    asked = {"top_logprobs_num": body.top_logprobs_num, "logprob_start_len": 0, "max_new_tokens": 0}
    samples = await off_loop(service.measure, count, [{"lora_path": body.lora_path, **asked}], tokens)
    with service.admit(samples):
        return reply(await service.engine.async_logprobs(**dict(body)))
