"""A chat's reply as a response of OpenAI's Responses API, and as its events."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from rollout.api.base import BaseEngine
from rollout.server.errors import describe
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.handler import Json
from rollout.server.openai.views.responses_request import ResponsesRequest
from rollout.server.openai.views.view import Kind, View

_PART_TYPES = {"reasoning_content": "reasoning_text", "content": "output_text"}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text", "reasoning")


class ResponsesView(View):
    def __init__(self, handler: ChatHandler, body: ResponsesRequest, engine: BaseEngine) -> None:
        super().__init__(handler)
        self._body, self._engine = body, engine
        self._numbers = count()
        self._stem = uuid.uuid4().hex  # of all its ids, by which a later input shows where this response ends
        self._output: list[Json] = []
        self._reasoning = ""

    def begin(self, chunk: Json) -> Iterator[Json]:
        body = self._body
        self.result = {
            "id": f"resp_{self._stem}",
            "object": "response",
            "created_at": chunk["created"],
            "model": chunk["model"],
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **body.model_dump(include={*_ECHOED}),
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        yield self._event("created", response=self.result)
        yield self._event("in_progress", response=self.result)

    def open_text(self, kind: Kind) -> Iterator[Json]:
        if kind == "content":
            yield self._add_item("msg", type="message", role="assistant", content=[])
        else:
            yield self._add_item("rs", type="reasoning", summary=[], content=[])
        yield self._of_item("content_part.added", content_index=0, part=_part(kind, ""))

    def add_text(self, kind: Kind, text: str) -> Iterator[Json]:
        yield self._of_text(kind, "delta", delta=text)

    def close_text(self, kind: Kind, whole: str, cut_off: bool) -> Iterator[Json]:
        if kind == "reasoning_content":
            self._reasoning += whole
        yield self._of_text(kind, "done", text=whole)
        yield self._of_item("content_part.done", content_index=0, part=_part(kind, whole))
        yield self._end_item(content=[_part(kind, whole)], status="incomplete" if cut_off else "completed")

    def add_call(self, call_id: str, name: str, arguments: str) -> Iterator[Json]:
        yield self._add_item("fc", type="function_call", call_id=call_id, name=name, arguments="")
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
        yield self._end_item(arguments=arguments, status="completed")

    def end(self, choice: Json, usage: Json) -> Iterator[Json]:
        reason, drawn = choice["finish_reason"], usage["completion_tokens"]
        status = "incomplete" if reason in ("length", "abort") else "completed"
        if not self._output and reason != "abort":  # or the turn would be missing from the next input
            yield from self.open_text("content")
            yield from self.close_text("content", "", cut_off=reason == "length")
        if status == "incomplete":  # the API has no word for an abort
            self.result["incomplete_details"] = {"reason": "max_output_tokens" if reason == "length" else None}
        reasoning = self._engine.tokenize(self._reasoning, add_special_tokens=False) if self._reasoning else []
        self.result["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
            "output_tokens": drawn,
            "output_tokens_details": {"reasoning_tokens": min(len(reasoning), drawn)},
            "total_tokens": usage["total_tokens"],
        }
        self.result["status"] = status
        yield self._event(status, response=self.result)

    def fail(self, error: Exception) -> Iterator[Json]:
        """The `openai` package raises only at an event that has the key `error`."""
        fields = describe(error)[1]["error"]
        flat = {"code": fields["type"], "message": fields["message"], "param": fields["param"]}
        yield {"type": "error", "sequence_number": next(self._numbers), **flat, "error": fields}

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _add_item(self, prefix: str, **fields: Any) -> Json:
        name = f"{prefix}_{self._stem}_{len(self._output)}"
        self._output.append({"id": name, "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, **fields: Any) -> Json:
        self._output[-1].update(fields)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _of_item(self, name: str, /, **fields: Any) -> Json:
        return {**self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1), **fields}

    def _of_text(self, kind: Kind, stage: str, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if kind == "content" else {}
        return self._of_item(f"{_PART_TYPES[kind]}.{stage}", content_index=0, **logprobs, **fields)


def _part(kind: Kind, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text, **({"annotations": []} if kind == "content" else {})}
