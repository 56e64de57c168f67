"""A server's sessions, within their limits. Only the event loop uses it."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException

from rollout.protocol.server_limits import ServerLimits
from rollout.server.errors import BusyError, NotFoundError
from rollout.server.openai.sessions.record import Record

logger = logging.getLogger("rollout")

_TOKEN_BYTES = 36  # of JSON, about: an id, a mask, a logprob and a version


@dataclass
class _Entry:
    used: float
    record: Record = field(default_factory=Record)
    requests: int = 0  # that are under way
    tokens: int = 0  # that the store has counted


class SessionStore:
    def __init__(self, limits: ServerLimits) -> None:
        self._limits = limits
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # the longest unused first
        self._expired: OrderedDict[str, None] = OrderedDict()  # so that none of them starts again unnoticed
        self._tokens = 0

    @contextmanager
    def use(self, name: str) -> Iterator[Record]:
        """For a request that may add to it. The session does not expire meanwhile."""
        entry = self._find(name)
        self._check_room(entry)
        if entry is None:
            entry = self._entries[name] = _Entry(time.monotonic())
        entry.requests += 1
        try:
            yield entry.record
        finally:
            entry.requests -= 1
            if self._entries.get(name) is entry:  # or else it was deleted meanwhile
                tokens = entry.record.tokens
                self._tokens += tokens - entry.tokens
                entry.tokens = tokens
                self._touch(name)
                if not (tokens or entry.requests):  # refused requests must not fill the store
                    self._remove(name)

    def check_growth(self, record: Record, given: int) -> None:
        """Before a request adds so many given tokens, which its own reply does not show."""
        if (record.tokens + given) * _TOKEN_BYTES > self._limits.max_reply_bytes:
            raise ValueError(
                "with a copy of the prompt for each choice, the session might not fit in a reply (--max-reply-bytes)"
            )

    def peek(self, name: str) -> Record | None:
        entry = self._find(name)
        return None if entry is None else entry.record

    def get(self, name: str) -> Record:
        record = self.peek(name)
        if record is None:
            raise _unknown(name)
        self._touch(name)
        return record

    def delete(self, name: str) -> None:
        if name in self._expired:
            del self._expired[name]
        elif name in self._entries:
            self._remove(name)
        else:
            raise _unknown(name)

    def _find(self, name: str) -> _Entry | None:
        self._expire()
        if name in self._expired:
            raise HTTPException(
                410,
                f"the session {name!r} expired after {self._limits.max_session_idle_seconds} s without use "
                "(--max-session-idle-seconds); DELETE it to use its id again",
            )
        return self._entries.get(name)

    def _check_room(self, entry: _Entry | None) -> None:
        limits, advice = self._limits, "DELETE those that have been read"
        if entry is None and len(self._entries) >= limits.max_sessions:
            raise BusyError(f"the server holds {len(self._entries)} sessions (--max-sessions); {advice}")
        if self._tokens >= limits.max_session_tokens:
            raise BusyError(f"the server's sessions hold {self._tokens} tokens (--max-session-tokens); {advice}")
        if entry is not None and entry.tokens * _TOKEN_BYTES > limits.max_reply_bytes // 2:
            raise ValueError(
                f"the session has {entry.tokens} tokens, and with more it might not fit in a reply (--max-reply-bytes)"
            )

    def _expire(self) -> None:
        seconds = self._limits.max_session_idle_seconds
        deadline = time.monotonic() - seconds
        while self._entries:
            name, entry = next(iter(self._entries.items()))
            if entry.used > deadline:
                return
            if entry.requests:
                self._touch(name)
                continue
            logger.warning("The session %r has expired with %d tokens, unused for %d s", name, entry.tokens, seconds)
            self._remove(name)
            self._expired[name] = None
            if len(self._expired) > self._limits.max_sessions:
                self._expired.popitem(last=False)

    def _touch(self, name: str) -> None:
        self._entries[name].used = time.monotonic()
        self._entries.move_to_end(name)

    def _remove(self, name: str) -> None:
        self._tokens -= self._entries.pop(name).tokens


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"there is no session {name!r}: none of its requests was answered, or it was deleted")
