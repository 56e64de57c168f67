"""What completions and chat completions share: one call of `generate`, as a whole reply or as chunks."""

from __future__ import annotations

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

from rollout.calls.generate import Reply
from rollout.server.openai.context import openai_wording
from rollout.server.openai.schema import Shared
from rollout.server.service import Service
from rollout.text.pieces import piece_bytes

Json = dict[str, Any]


class Exchange(ABC):
    """A subclass fills in `prompts`, and adds to `sampling` and `options`."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Shared) -> None:
        self._adapter = service.choose_adapter(body.model, body.lora_path)
        self._service, self._shared, self.tokenizer = service, body, service.engine.tokenizer
        self.prompts: list[list[int]] = []
        self.sampling = body.sampling()
        self.options: Json = {"rid": body.rid, "lora_path": self._adapter}
        self.n = body.n or 1
        self._id, self._created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())
        self._metas: dict[int, Json] = {}  # the newest of each choice
        self._announced: set[int] = set()  # the choices whose prompt ids have been sent
        if self.tokenizer is None and not body.return_token_ids:
            raise ValueError("the server has no tokenizer, so it cannot return text: pass return_token_ids")

    @classmethod
    async def prepare(cls, service: Service, body: Any) -> Exchange:
        """Templates, tokenizers and grammars take their time, so this leaves the event loop."""
        with openai_wording(service):
            return await asyncio.to_thread(cls, service, body)

    @abstractmethod
    def content(self, index: int, reply: Reply, streaming: bool) -> Json:
        """The fields of a choice that differ between the routes. In a stream, `reply` holds only what is new."""

    def opening(self) -> Json | None:
        """The fields of a chunk that a stream sends for every choice, in order, before any token."""
        return None

    def describe_prompt(self) -> Json:
        """Fields for the whole reply, or for its first chunk."""
        return {}

    def piece(self, token: int) -> bytes:
        return b"" if self.tokenizer is None else piece_bytes(self.tokenizer, token)

    def spell(self, token: int) -> str:
        """OpenAI's name for a token, which may be part of a character. One without bytes has vLLM's."""
        piece = self.piece(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    async def whole(self) -> Json:
        result = await self._generate()
        return await asyncio.to_thread(self._reply, result if isinstance(result, list) else [result])

    def _reply(self, replies: list[Reply]) -> Json:
        choices = [self._choice(index, reply, streaming=False) for index, reply in enumerate(replies)]
        return {**self._envelope(self.reply_object, choices), "usage": self._usage(), **self.describe_prompt()}

    async def stream(self) -> AsyncGenerator[Json, None]:
        """Bad input is raised by this call, before the first chunk."""
        return self._chunks(await self._generate(stream=True, incremental=True, coalesce=True))

    async def _generate(self, **streaming: Any) -> Any:
        service = self._service
        service.admit(len(self.prompts), [self.sampling, self.options])
        ids = self.prompts[0] if len(self.prompts) == 1 else self.prompts
        sampling = service.with_processors(self.sampling)
        with openai_wording(service, self.prompts, self.sampling["max_new_tokens"]):
            return await service.engine.async_generate(None, sampling, ids, **streaming, **self.options)

    async def _chunks(self, replies: AsyncGenerator[Reply, None]) -> AsyncGenerator[Json, None]:
        asked, once = self._shared.stream_options, self.describe_prompt()

        def chunk(choice: Json) -> Json:
            nonlocal once
            extra, once = once, {}
            usage = self._usage() if asked and asked.continuous_usage_stats else None
            return {**self._envelope(self.chunk_object, [choice]), "usage": usage, **extra}

        async with aclosing(replies):
            if (opening := self.opening()) is not None:
                empty = dict.fromkeys(["finish_reason", "matched_stop", "weight_version", "weight_versions"])
                for index in range(len(self.prompts) * self.n):
                    yield chunk({"index": index, **empty, **opening, **self._ids(index, None)})
            async for reply in replies:
                yield chunk(self._choice(reply.get("index", 0), reply, streaming=True))
        if asked and asked.include_usage:
            yield {**self._envelope(self.chunk_object, []), "usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self._adapter or self._service.settings.served_model_name
        return {"id": self._id, "object": kind, "created": self._created, "model": model, "choices": choices}

    def _choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        meta = self._metas[index] = reply["meta_info"]
        finish = meta["finish_reason"] or {}
        return {
            "index": index,
            "finish_reason": finish.get("type"),
            "matched_stop": finish.get("matched"),
            "weight_version": meta["weight_version"],
            "weight_versions": meta["weight_versions"],
            **self.content(index, reply, streaming),
            **self._ids(index, reply["output_ids"]),
        }

    def _ids(self, index: int, drawn: list[int] | None) -> Json:
        if not self._shared.return_token_ids:
            return {}
        prompt = None if index in self._announced else self.prompts[index // self.n]
        self._announced.add(index)
        return {"token_ids": drawn, "prompt_token_ids": prompt}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        lengths = {index // self.n: meta["prompt_tokens"] for index, meta in self._metas.items()}  # with their images
        read = sum(lengths.get(index, len(prompt)) for index, prompt in enumerate(self.prompts))
        drawn = sum(meta["completion_tokens"] for meta in self._metas.values())
        cached = sum(meta["cached_tokens"] for index, meta in self._metas.items() if index % self.n == 0)
        counts = {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}
