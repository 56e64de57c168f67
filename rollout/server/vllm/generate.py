"""/inference/v1/generate: token ids in, token ids out."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Response

from rollout.api.generate import Reply
from rollout.server.openai.context import openai_wording
from rollout.server.openai.handler import Json, ranked_positions
from rollout.server.service import Served, Service
from rollout.server.threads import off_loop
from rollout.server.transport import CancellableRoute, EventStream, reply
from rollout.server.vllm.schema import GenerateRequest, StreamOptions

router = APIRouter(route_class=CancellableRoute)

_FEW_ENTRIES = 2048  # of logprobs, beyond which building them would hold up the event loop


@router.post("/inference/v1/generate")
async def generate_tokens(body: GenerateRequest, service: Served) -> Response:
    call = _Call(body, service)
    with service.admit(call.samples), openai_wording(service, [body.token_ids]):
        result: Any = await service.engine.async_generate(None, call.sampling, body.token_ids, **call.options)
    if body.stream:
        return EventStream(call.chunks(result))
    replies = result if isinstance(result, list) else [result]
    return reply(await off_loop(call.whole, replies, large=call.is_large(replies)))


class _Call:
    """A body as the engine's arguments, within the server's limits, and the engine's replies as vLLM's."""

    def __init__(self, body: GenerateRequest, service: Service) -> None:
        self._body, self._params = body, body.sampling_params
        params, length = self._params, len(body.token_ids)
        adapter = service.choose_adapter(body.model)
        self._id = body.request_id or uuid.uuid4().hex
        self._model = adapter or service.settings.served_model_name
        self._top = max(params.logprobs or 0, params.prompt_logprobs or 0)  # the engine has one number for both
        self._generated = self._cached = 0
        self.sampling = params.for_engine(service.engine.stats()["context_length"] - length)
        self.options: Json = {
            "rid": self._id,
            "lora_path": adapter,
            "cache_salt": body.cache_salt,
            "return_logprob": params.logprobs is not None or params.prompt_logprobs is not None,
            "top_logprobs_num": self._top,
            "return_ranks": bool(self._top) or params.prompt_logprobs is not None,
            "logprob_start_len": None if params.prompt_logprobs is None else 0,
        }
        if body.stream:
            self.options.update(stream=True, incremental=True, coalesce=True)
        self.samples = service.measure(1, [self.sampling, self.options], length)

    def is_large(self, replies: list[Reply]) -> bool:
        scored = len(replies[0]["meta_info"].get("input_token_logprobs", ()))
        return (scored + sum(len(each["output_ids"]) + 1 for each in replies)) * (1 + self._top) > _FEW_ENTRIES

    def whole(self, replies: list[Reply]) -> Json:
        choices = [self._choice(index, each) for index, each in enumerate(replies)]
        return {
            **self._envelope(choices, with_usage=True, with_prompt=True),
            "model": self._model,
            "created": int(time.time()),
            "prompt_logprobs": self._prompt_logprobs(replies[0]["meta_info"]),
        }

    async def chunks(self, replies: AsyncGenerator[Reply, None]) -> AsyncGenerator[Json, None]:
        options, is_first = self._body.stream_options or StreamOptions(), True
        async with aclosing(replies):
            async for each in replies:
                choice = await off_loop(self._choice, each.get("index", 0), each, large=self.is_large([each]))
                yield self._envelope([choice], bool(options.continuous_usage_stats), with_prompt=is_first)
                is_first = False
        if options.include_usage:
            yield self._envelope([], with_usage=True, with_prompt=False)

    def _envelope(self, choices: list[Json], with_usage: bool, with_prompt: bool) -> Json:
        prompt = self._body.token_ids
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": self._generated,
            "total_tokens": len(prompt) + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return {
            "request_id": self._id,
            "output_mode": "tokens",
            "choices": choices,
            "usage": usage if with_usage else None,
            "prompt_token_ids": prompt if with_prompt and self._body.return_token_ids else None,
        }

    def _choice(self, index: int, result: Reply) -> Json:
        meta = result["meta_info"]
        self._generated += len(result["output_ids"])
        if index == 0:
            self._cached = meta["cached_tokens"]
        finish = meta["finish_reason"] or {}
        stop = finish.get("matched")
        is_eos = isinstance(stop, int) and stop not in (self._params.stop_token_ids or ())
        return {
            "index": index,
            "token_ids": result["output_ids"],
            "logprobs": self._logprobs(meta),
            "sampling_mask": meta.get("output_token_candidates"),
            "finish_reason": finish.get("type"),
            "stop_reason": None if is_eos else stop,
            "weight_versions": meta["weight_versions"] if finish else None,
        }

    def _logprobs(self, meta: Json) -> Json | None:
        if self._params.logprobs is None:
            return None
        content = []
        for position in ranked_positions(meta, "output", self._params.logprobs):
            # vLLM named the token by `token` before 0.32, and by `token_id` since. Clients of both are in use.
            entries = [{"token": f"token_id:{token}", "token_id": token, **facts} for token, facts in position.items()]
            content.append({**entries[0], "top_logprobs": entries})
        return {"content": content}

    def _prompt_logprobs(self, meta: Json) -> list[Any] | None:
        if self._params.prompt_logprobs is None:
            return None
        positions = ranked_positions(meta, "input", self._params.prompt_logprobs)
        return [None, *({str(token): facts for token, facts in each.items()} for each in positions[1:])]
