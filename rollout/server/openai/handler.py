"""What completions and chat completions share: one call of `generate`, as a whole reply or as chunks."""

from __future__ import annotations

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from rollout.api.generate import Reply
from rollout.server.keys import join_salts
from rollout.server.openai.context import openai_wording
from rollout.server.openai.host import Host
from rollout.server.openai.schema import GenerationRequest
from rollout.server.threads import off_loop
from rollout.text.pieces import piece_bytes

Json = dict[str, Any]
B = TypeVar("B", bound=GenerationRequest)
H = TypeVar("H", bound="Handler")

_FEW_CHOICES, _FEW_ENTRIES = 64, 4096


class Handler(ABC, Generic[B]):
    """A subclass fills in `prompts`, and adds to `sampling` and `options`."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Host, body: B) -> None:
        self._adapter = service.choose_adapter(body.model, body.lora_path)
        self._service = service
        self._body = body
        self.tokenizer = service.engine.tokenizer
        self.prompts: list[list[int]] = []
        self.sampling = body.sampling()
        salt = join_salts(body.cache_salt, body.extra_key)
        self.options: Json = {"rid": body.rid, "lora_path": self._adapter, "cache_salt": salt}
        if body.return_routed_experts:
            self.options.update(return_routed_experts=True, routed_experts_start_len=body.routed_experts_start_len)
        if body.prompt_logprobs is not None:
            if body.stream:
                raise ValueError("prompt_logprobs is not supported in a stream")
            self.ask_for_logprobs(body.prompt_logprobs, of_prompt=True)
            self.options["return_ranks"] = True
        self.n = body.n or 1
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._usage = _Usage(self.n)
        self._announced: set[int] = set()  # the choices whose prompt ids have been sent
        self._extension: Json = {}  # SGLang's field of the whole reply, which speaks for the first choice
        if self.tokenizer is None and not body.return_token_ids:
            raise ValueError("the server has no tokenizer, so it cannot return text: pass return_token_ids")

    @classmethod
    async def prepare(cls: type[H], service: Host, body: Any, *session: Any, **options: Any) -> H:
        """Off the event loop, unless the request is small.

        Even few tools may ask for a large grammar, and a session reads the request's media.
        """
        with openai_wording(service):
            large = any([getattr(body, "tools", None), *session])
            return await off_loop(partial(cls, service, body, *session, **options), large=large)

    @abstractmethod
    def content(self, index: int, reply: Reply, streaming: bool) -> Json:
        """The fields of a choice that differ between the routes. In a stream, `reply` holds only what is new."""

    def opening(self) -> Json | None:
        """The fields of a chunk that a stream sends for every choice, in order, before any token."""
        return None

    def describe_prompt(self) -> Json:
        """Fields for the whole reply, or for its first chunk."""
        return {}

    def ask_for_logprobs(self, top: int | None, *, of_prompt: bool = False) -> None:
        """The engine has one count for the prompt and the completion, so each reader cuts the lists to its own."""
        most = max(top or 0, self.options.get("top_logprobs_num", 0))
        self.options.update(return_logprob=True, top_logprobs_num=most)
        if of_prompt:
            self.options["logprob_start_len"] = 0

    def prompt_logprobs(self, meta: Json) -> Json:
        """vLLM's field: at each position the given token and the likeliest, by id."""
        count = self._body.prompt_logprobs
        if count is None:
            return {}
        positions = [
            {str(token): {**facts, "decoded_token": self._text_of(token)} for token, facts in each.items()}
            for each in ranked_positions(meta, "input", count)[1:]
        ]
        return {"prompt_logprobs": [None, *positions]}

    def _text_of(self, token: int) -> str | None:
        return None if self.tokenizer is None else self.piece(token).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return b"" if self.tokenizer is None else piece_bytes(self.tokenizer, token)

    def spell(self, token: int) -> str:
        """OpenAI's name for a token, which may be part of a character. One without bytes has vLLM's."""
        piece = b"" if self._body.return_tokens_as_token_ids else self.piece(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    async def whole(self) -> Json:
        replies = _as_list(await self._generate())
        return await off_loop(self._reply, replies, large=self._is_large(replies))

    def whole_blocking(self) -> Json:
        with self._call() as arguments:
            return self._reply(_as_list(self._service.engine.generate(**arguments)))

    def _is_large(self, replies: list[Reply]) -> bool:
        """Whether making choices of them would hold up the event loop."""
        if len(replies) > _FEW_CHOICES:
            return True
        tokens = sum(
            len(each["output_ids"]) + len(each["meta_info"].get("input_token_logprobs", ())) for each in replies
        )
        return tokens * (1 + (self.options.get("top_logprobs_num") or 0)) > _FEW_ENTRIES

    def _reply(self, replies: list[Reply]) -> Json:
        choices = [self._choice(index, reply, streaming=False) for index, reply in enumerate(replies)]
        envelope = self._envelope(self.reply_object, choices)
        return {**envelope, "usage": self._usage.total(), **self.describe_prompt(), **self._extension}

    async def stream(self) -> AsyncGenerator[Json, None]:
        """Bad input is raised by this call, before the first chunk."""
        return self._chunks(await self._generate(stream=True, incremental=True, coalesce=True))

    async def _generate(self, **streaming: Any) -> Any:
        with self._call() as arguments:
            return await self._service.engine.async_generate(**arguments, **streaming)

    @contextmanager
    def _call(self) -> Iterator[Json]:
        """Around the call of `generate`, whose arguments it gives."""
        service = self._service
        self._usage.expect(self.prompts)
        shape = {"rows_have_prompts": self._body.return_token_ids}
        samples = service.measure(len(self.prompts), [self.sampling, self.options, shape], sum(map(len, self.prompts)))
        ids = self.prompts[0] if len(self.prompts) == 1 else self.prompts
        with service.admit(samples), openai_wording(service, self.prompts, self.sampling["max_new_tokens"]):
            yield {"sampling_params": service.with_processors(self.sampling), "input_ids": ids, **self.options}

    async def _chunks(self, replies: AsyncGenerator[Reply, None]) -> AsyncGenerator[Json, None]:
        stream_options, once = self._body.stream_options, self.describe_prompt()

        def chunk(choice: Json) -> Json:
            nonlocal once
            extra, once = once, {}
            usage = self._usage.total() if stream_options and stream_options.continuous_usage_stats else None
            return {**self._envelope(self.chunk_object, [choice]), "usage": usage, **extra}

        async with aclosing(replies):
            opening = self.opening()
            if opening is not None:
                empty = dict.fromkeys(["finish_reason", "matched_stop", "weight_version", "weight_versions"])
                for index in range(len(self.prompts) * self.n):
                    yield chunk({"index": index, **empty, **opening, **self._ids(index, None)})
            async for reply in replies:
                choose = partial(self._choice, reply.get("index", 0), reply, streaming=True)
                yield chunk(await asyncio.to_thread(choose) if self._is_large([reply]) else choose())
        if self._extension:
            yield {**self._envelope(self.chunk_object, []), "usage": None, **self._extension}
        if stream_options and stream_options.include_usage:
            yield {**self._envelope(self.chunk_object, []), "usage": self._usage.total()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self._adapter or self._service.settings.served_model_name
        return {"id": self._id, "object": kind, "created": self._created, "model": model, "choices": choices}

    def _choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        meta = reply["meta_info"]
        self._usage.note(index, meta)
        finish = meta["finish_reason"] or {}
        return {
            "index": index,
            "finish_reason": finish.get("type"),
            "matched_stop": finish.get("matched"),
            "weight_version": meta["weight_version"],
            "weight_versions": meta["weight_versions"],
            **self.content(index, reply, streaming),
            **self._ids(index, reply["output_ids"]),
            **self._routed_experts(index, meta),
        }

    def _routed_experts(self, index: int, meta: Json) -> Json:
        """They come with a sample's end. A lone choice does not repeat the reply's, which can be megabytes."""
        if "routed_experts" not in meta:
            return {}
        extension = {"sglext": {"routed_experts": meta["routed_experts"]}}
        if index == 0:
            self._extension = extension
        return extension if len(self.prompts) * self.n > 1 else {}

    def _ids(self, index: int, generated: list[int] | None) -> Json:
        if not self._body.return_token_ids:
            return {}
        prompt = None if index in self._announced else self.prompts[index // self.n]
        self._announced.add(index)
        return {"token_ids": generated, "prompt_token_ids": prompt}


def ranked_positions(meta: Json, side: str, count: int) -> list[dict[int, Json]]:
    """At each position of the "input" or "output", by id: its own token first, then the `count` likeliest."""
    tokens = meta[f"{side}_token_logprobs"]
    tops, ranks = (meta.get(f"{side}_{name}") or [None] * len(tokens) for name in ("top_logprobs", "token_ranks"))
    positions = []
    for (logprob, token, _), top, own_rank in zip(tokens, tops, ranks, strict=True):
        likeliest = (top or [])[:count]
        # Clients sort by rank, so a token that only ties with the last of the likeliest comes after them.
        position = {token: {"logprob": logprob, "rank": own_rank and max(own_rank, len(likeliest) + 1)}}
        for rank, (logprob, token, _) in enumerate(likeliest, 1):
            position[token] = {"logprob": logprob, "rank": rank}
        positions.append(position)
    return positions


def _as_list(result: Any) -> list[Reply]:
    return result if isinstance(result, list) else [result]


class _Usage:
    """Running sums, since every chunk may show them. A prompt counts once, however many choices it has."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._parts: dict[tuple[str, int], int] = {}
        self._sums: Counter[str] = Counter()

    def expect(self, prompts: list[list[int]]) -> None:
        for place, prompt in enumerate(prompts):
            self._set("prompt_tokens", place, len(prompt))

    def note(self, index: int, meta: Json) -> None:
        self._set("prompt_tokens", index // self._n, meta["prompt_tokens"])  # now with its images
        self._set("completion_tokens", index, meta["completion_tokens"])
        if index % self._n == 0:
            self._set("cached_tokens", index, meta["cached_tokens"])

    def _set(self, name: str, place: int, count: int) -> None:
        self._sums[name] += count - self._parts.get((name, place), 0)
        self._parts[name, place] = count

    def total(self) -> Json:
        prompt, completion = self._sums["prompt_tokens"], self._sums["completion_tokens"]
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": self._sums["cached_tokens"]}}
