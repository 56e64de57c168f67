"""What the two APIs share: a request becomes a chat's, and the chat's deltas become a series of blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, ClassVar, Literal, get_args

from fastapi import Response
from pydantic import BaseModel, ConfigDict
from starlette.types import Scope, Send

from rollout.server.errors import describe
from rollout.server.json_writer import to_json
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import ChatRequest, ModelRequest, Sampling
from rollout.server.transport import EventStream, reply

Kind = Literal["reasoning_content", "content"]  # of a block of text, by its key in a chat's message


class Part(BaseModel):
    """Of a request. A key that it lacks is refused by name, unless that asks for nothing."""

    model_config = ConfigDict(strict=True, extra="allow")
    # Hints for a cache, and what clients copy from a reply or add to it.
    harmless: ClassVar[tuple[str, ...]] = ("cache_control", "prompt_cache_breakpoint", "parsed", "parsed_output")
    neutral: ClassVar[dict[str, Any]] = {}

    def model_post_init(self, _: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in self.harmless and value not in (None, [], self.neutral.get(name)):
                raise ValueError(f"{name:.80} is not supported")


class ViewRequest(Sampling, ModelRequest):
    """With the chat route's extensions."""

    stream: bool | None = None
    min_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None

    def chat_request(self, **fields: Any) -> ChatRequest:
        self.refuse_other_fields()
        if self.n not in (None, 1):
            raise ValueError("n is not supported here; use /v1/chat/completions")
        if getattr(self, "separate_reasoning", None) is False:
            raise ValueError("separate_reasoning is not supported here as false; use /v1/chat/completions")
        given = {name: getattr(self, name) for name in ViewRequest.model_fields}
        given |= {name: value for name, value in fields.items() if value is not None}
        usage = {"include_usage": True, "continuous_usage_stats": True} if self.stream else None
        return ChatRequest.model_validate({**given, "separate_reasoning": True, "stream_options": usage})


def read_part(place: str, given: Any, kinds: dict[str, type[Part]], default: str | None = None) -> Any:
    """By its `type`. pydantic's unions would answer an unknown one with the faults of every branch."""
    kind = given.get("type") or default if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"{place}: the type {kind!r:.80} is not supported; use {', '.join(kinds)}")
    try:
        return kinds[kind].model_validate({key: value for key, value in given.items() if key != "type"})
    except ValueError as error:
        raise ValueError(f"{place}: {describe(error)[1]['message']}") from None


def add_to_turn(messages: list[Json], key: str, value: Any) -> None:
    """Text or a list of calls. A turn of the model is several blocks or items there, and one message in a chat."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1][key] = messages[-1].get(key, type(value)()) + value


class View(ABC):
    """Of one reply. Its methods yield a stream's events, and build `result` on the way."""

    def __init__(self, handler: ChatHandler) -> None:
        self._handler = handler
        self._open: Kind | None = None
        self._pieces: list[str] = []
        self.result: Json = {}

    @abstractmethod
    def begin(self, chunk: Json) -> Iterator[Json]: ...

    @abstractmethod
    def open_text(self, kind: Kind) -> Iterator[Json]: ...

    @abstractmethod
    def add_text(self, kind: Kind, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close_text(self, kind: Kind, whole: str, cut_off: bool) -> Iterator[Json]: ...

    @abstractmethod
    def add_call(self, call_id: str, name: str, arguments: str) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, choice: Json, usage: Json) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: Exception) -> Iterator[Json]: ...

    async def whole(self) -> Response:
        answer = await self._handler.whole()
        [choice] = answer["choices"]
        for _ in self._read(answer, choice, choice["message"]):
            pass
        return reply(self.result)

    async def stream(self) -> Response:
        return _NamedEventStream(self._events(await self._handler.stream()))

    async def _events(self, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        async with aclosing(chunks):
            try:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        for event in self._read(chunk, choice, choice["delta"]):
                            yield event
            except Exception as error:
                for event in self.fail(error):
                    yield event

    def _read(self, chunk: Json, choice: Json, delta: Json) -> Iterator[Json]:
        if not self.result:
            yield from self.begin(chunk)
        for kind in get_args(Kind):
            if text := delta.get(kind):
                if self._open != kind:
                    yield from self._close()
                    yield from self.open_text(kind)
                    self._open = kind
                self._pieces.append(text)
                yield from self.add_text(kind, text)
        for call in delta.get("tool_calls", ()):
            yield from self._close()
            yield from self.add_call(call["id"], **call["function"])
        if choice["finish_reason"] is not None:
            yield from self._close(cut_off=choice["finish_reason"] in ("length", "abort"))
            yield from self.end(choice, chunk["usage"])

    def _close(self, cut_off: bool = False) -> Iterator[Json]:
        if self._open is not None:
            yield from self.close_text(self._open, "".join(self._pieces), cut_off)
            self._open, self._pieces = None, []


class _NamedEventStream(EventStream):
    """Each event is named by its type, and none marks the end."""

    async def _pump(self, scope: Scope, send: Send) -> None:
        async with aclosing(self._events):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for event in self._events:
                body = b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})
