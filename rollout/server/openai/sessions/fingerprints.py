"""Tells whether a message that comes back is the one that was seen, however its client has spelt it."""

from __future__ import annotations

import hashlib
import json
from typing import Any, NamedTuple

from rollout.text.chat.messages import parsed_arguments
from rollout.text.chat.tools import Json, function_of


class Fingerprint(NamedTuple):
    body: bytes
    reasoning: bytes | None = None
    call_ids: tuple[str | None, ...] = ()

    def repeats(self, seen: Fingerprint) -> bool:
        """Most clients leave the reasoning out, and some give calls their own ids."""
        return self.body == seen.body and self.reasoning in (None, seen.reasoning)


def digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=repr).encode(), digest_size=16).digest()


def fingerprint(message: Json) -> Fingerprint:
    """Of a message that has been read, with its media."""
    if message["role"] != "assistant":
        return Fingerprint(digest({key: value for key, value in message.items() if key != "cache_control"}))
    # Clients add keys of their own to a reply, trim its text, and parse its arguments and write them again.
    content, calls = message.get("content") or "", message.get("tool_calls", ())
    functions = [(function["name"], _arguments(function["arguments"])) for function in map(function_of, calls)]
    reasoning = (message.get("reasoning_content") or "").strip()
    return Fingerprint(
        digest([content.strip() if isinstance(content, str) else content, functions]),
        digest(reasoning) if reasoning else None,
        tuple(call.get("id") for call in calls),
    )


def _arguments(given: Any) -> Any:
    parsed = parsed_arguments(given)
    return given if parsed is None else json.loads(json.dumps(parsed), parse_float=_number)


def _number(text: str) -> int | float:
    """JavaScript writes 2.0 as 2."""
    value = float(text)
    return int(value) if value.is_integer() else value
