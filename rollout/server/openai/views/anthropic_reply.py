"""A chat's reply as a message of Anthropic's API, and as its events."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from typing import Any

from rollout.server.anthropic_errors import anthropic_error
from rollout.server.errors import BusyError, describe
from rollout.server.openai.chat import ChatHandler
from rollout.server.openai.handler import Json
from rollout.server.openai.views.view import Kind, View

_BLOCK_TYPES = {"reasoning_content": "thinking", "content": "text"}
# At `pause_turn`, a client sends the reply back for the model to go on.
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}


class MessagesView(View):
    def __init__(self, handler: ChatHandler, stop_sequences: list[str]) -> None:
        super().__init__(handler)
        self._stop_sequences = stop_sequences
        self._blocks: list[Json] = []

    def begin(self, chunk: Json) -> Iterator[Json]:
        self.result = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": chunk["model"],
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(chunk["usage"]),
        }
        yield {"type": "message_start", "message": self.result}

    def open_text(self, kind: Kind) -> Iterator[Json]:
        name = _BLOCK_TYPES[kind]
        yield self._start({"type": name, name: "", **({"signature": ""} if name == "thinking" else {})})

    def add_text(self, kind: Kind, text: str) -> Iterator[Json]:
        name = _BLOCK_TYPES[kind]
        yield self._event("delta", delta={"type": f"{name}_delta", name: text})

    def close_text(self, kind: Kind, whole: str, cut_off: bool) -> Iterator[Json]:
        self._blocks[-1][_BLOCK_TYPES[kind]] = whole
        yield self._event("stop")

    def add_call(self, call_id: str, name: str, arguments: str) -> Iterator[Json]:
        yield self._start({"type": "tool_use", "id": call_id, "name": name, "input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        self._blocks[-1]["input"] = json.loads(arguments)
        yield self._event("stop")

    def end(self, choice: Json, usage: Json) -> Iterator[Json]:
        if choice["finish_reason"] == "abort":
            # Only a session can reopen reasoning, which a template closes or drops.
            in_thought = self._blocks and self._blocks[-1]["type"] == "thinking"
            if not self._handler.can_go_on(0) or (in_thought and not self._handler.in_session):
                raise BusyError("the message was aborted where it cannot be continued; send the request again")
        delta = {"stop_reason": _STOP_REASONS[choice["finish_reason"]], "stop_sequence": None}
        if choice["finish_reason"] == "stop" and choice["matched_stop"] in self._stop_sequences:
            delta = {"stop_reason": "stop_sequence", "stop_sequence": choice["matched_stop"]}
        self.result.update(delta, usage=_usage(usage))
        yield {"type": "message_delta", "delta": delta, "usage": self.result["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(*describe(error))

    def _start(self, block: Json) -> Json:
        self._blocks.append(block)
        return self._event("start", content_block=block)

    def _event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}


def _usage(usage: Json) -> Json:
    """Here `input_tokens` leaves out those from the cache."""
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
