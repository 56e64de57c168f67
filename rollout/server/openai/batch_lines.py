"""One line of a batch, from its request to its line of output."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence

from rollout.common.jsonl import Line, encode_line, read_lines
from rollout.errors import AbortedError, ClosedError, OutOfMemoryError, StateError
from rollout.server.errors import BusyError, describe
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.completions import CompletionHandler
from rollout.server.openai.embeddings import embed
from rollout.server.openai.handler import Json
from rollout.server.openai.schema import ChatRequest, CompletionRequest, EmbeddingRequest, ModelRequest
from rollout.server.service import Service

MAX_LINES = 1_000_000
MAX_LINE_BYTES = 32 << 20  # nothing else in the process runs while a line is parsed
RETRY_SECONDS = 1.0

_BODIES: dict[str, type[ModelRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
}

Result = tuple[int, bool, bytes]  # a line's number, whether it failed, and its line of output


def read_batch(data: bytes, name: str) -> list[Line]:
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise ValueError(f"{name} has more than {MAX_LINES} lines, which is the limit for a batch")
    for number, line in enumerate(data.splitlines(), 1):
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(f"line {number} of {name} is over the limit of {MAX_LINE_BYTES} bytes for one request")
    return read_lines(data, name)


class LineRunner:
    def __init__(self, service: Service, endpoint: str, lines: Sequence[Line]) -> None:
        self._service = service
        self._endpoint = endpoint
        self._kind = _BODIES[endpoint]
        self._first_uses = {_custom_id(line): line.number for line in reversed(lines)}

    async def answer(self, line: Line) -> Result:
        custom_id = _custom_id(line)
        try:
            reply = await self._generate(self._body(line, custom_id))
            response = {"status_code": 200, "request_id": reply["id"], "body": reply}
            return line.number, False, _output(custom_id, response, None)
        except ClosedError:
            raise
        except Exception as failure:
            fields = describe(failure)[1]["error"]
            code = fields["code"] if isinstance(fields["code"], str) else fields["type"]
            error = {"code": code, "message": f"line {line.number}: {fields['message']}", "line": line.number}
            return line.number, True, _output(custom_id, None, error)

    def _body(self, line: Line, custom_id: str | None) -> ModelRequest:
        request = line.parse()
        if custom_id is None:
            raise ValueError("it needs a custom_id, which is a string")
        if self._first_uses[custom_id] != line.number:
            raise ValueError(f"its custom_id was already used in line {self._first_uses[custom_id]}")
        # A table gives null to the lines that left them out.
        route = request.get("method") or "POST", request.get("url") or self._endpoint
        if route != ("POST", self._endpoint):
            raise ValueError(
                f"its method and url must be POST and {self._endpoint}, the batch's endpoint, not {route!r:.80}"
            )
        body = request.get("body")
        if not isinstance(body, dict) or body.get("stream"):
            raise ValueError("it needs a body, which is an object and does not ask for a stream")
        for name in self._kind.model_fields:
            if request.get(name) is not None and name not in body:
                raise ValueError(f"it has {name} beside its body, where that has no effect; move it into the body")
        return self._kind.model_validate(body)

    async def _generate(self, body: ModelRequest) -> Json:
        """A trainer's pauses, releases and use of memory are not the line's fault, so it is tried again after them."""
        while True:
            try:
                if isinstance(body, EmbeddingRequest):
                    return await embed(self._service, body)
                handler = await (ChatHandler if isinstance(body, ChatRequest) else CompletionHandler).prepare(
                    self._service, body
                )
                reply = await handler.whole()
                if all(choice["finish_reason"] != "abort" for choice in reply["choices"]):
                    return reply
            except ClosedError:
                raise
            except (AbortedError, StateError, BusyError, OutOfMemoryError):
                pass
            await asyncio.sleep(RETRY_SECONDS)
            while self._service.engine.stats()["state"].startswith(("released", "weights")):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)


def _output(custom_id: str | None, response: Json | None, error: Json | None) -> bytes:
    name = f"batch_req_{uuid.uuid4().hex}"
    return encode_line({"id": name, "custom_id": custom_id, "response": response, "error": error})


def _custom_id(line: Line) -> str | None:
    try:
        name = line.parse().get("custom_id")
    except ValueError:
        return None
    return name if isinstance(name, str) else None
