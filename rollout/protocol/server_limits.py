"""The server's limits, each of which is also a flag."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from rollout.common import checks


def _limit(default: int, what: str) -> Any:
    return field(default=default, metadata={"what": what})


@dataclass(frozen=True)
class ServerLimits:
    """Far above what RL clients send. They turn a mistake into a quick error, instead of a server out of memory."""

    max_body_bytes: int = _limit(256 << 20, "bytes in a request or an uploaded file")
    max_body_values: int = _limit(40_000_000, "JSON values in a request")
    max_body_seconds: int = _limit(300, "seconds of waiting for a request's body")
    max_reply_bytes: int = _limit(2 << 30, "bytes in a reply")
    max_batch_size: int = _limit(65536, "samples in a request")
    max_n: int = _limit(4096, "samples of one prompt")
    max_logprobs: int = _limit(1024, "extra logprobs at one position")
    max_queued_requests: int = _limit(131072, "samples that may wait before new requests are turned away")
    max_queued_bytes: int = _limit(8 << 30, "bytes of memory that large requests may hold together")
    max_sessions: int = _limit(65536, "sessions that are kept at a time")
    max_session_tokens: int = _limit(1 << 28, "tokens that all sessions may hold together")
    max_session_idle_seconds: int = _limit(21600, "seconds after which an unused session expires")

    def __post_init__(self) -> None:
        for limit in fields(self):
            checks.integer(limit.name, getattr(self, limit.name), 1)

    def check(self, name: str, count: int) -> None:
        most = getattr(self, name)
        if count > most:
            what = next(limit.metadata["what"] for limit in fields(self) if limit.name == name)
            raise ValueError(f"{count} {what} are over the server's limit of {most} (--{name.replace('_', '-')})")
