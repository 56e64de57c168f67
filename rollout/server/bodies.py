"""Reads the JSON bodies of requests, within limits on each and on all of them together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from rollout.errors import ContextLengthError
from rollout.protocol.server_limits import ServerLimits
from rollout.server.errors import BusyError
from rollout.server.json_reader import JsonReader

_VALUE_BYTES = 40  # of memory: a number, and its place in a list
_READ_TOGETHER_BYTES = 256 << 20  # of memory. Beyond it, large bodies are read one after another
_TURN_SECONDS = 2
_MAX_LIST_LENGTH = 1 << 19  # twice the largest vocabulary
_TOKEN_KEYS = ("input_ids", "token_ids", "prompt_ids", "completion_ids", "prompts", "prompt", "input", "query", "items")
# Only these hold batches. Everything else gets a share of the limit on values.
_NESTED_KEYS = ("prompts", "conv", "batch")
_BATCH_KEYS = {*_TOKEN_KEYS, *_NESTED_KEYS, "tokens", "token_ids_logprob", "label_token_ids"}
_OPTIONS_SHARE = 10


class _ExpiringLock:
    """One body's hold on a lock. It lapses if the next piece is late, so a slow sender holds nobody up."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock = lock
        self._expiry: asyncio.TimerHandle | None = None

    async def acquire(self) -> None:
        if self._expiry is None:
            await self._lock.acquire()
        else:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_TURN_SECONDS, self.release)

    def release(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
            self._expiry = None
            self._lock.release()


class BodyReader:
    """For one event loop. Only a body of more than one piece counts, so a command never waits behind a batch."""

    def __init__(self, limits: ServerLimits, context: int) -> None:
        self._limits, self._context = limits, context
        self._longest = max(_MAX_LIST_LENGTH, context, limits.max_batch_size)
        self._reading = self._held = 0  # bytes of memory: of bodies that are arriving, and of all not yet answered
        self._parsing, self._alone = asyncio.Lock(), asyncio.Lock()

    async def read(self, chunks: AsyncIterator[bytes]) -> tuple[Any, int]:
        """The body's value and its length. Its memory counts until the calling task ends."""
        reader, turn = JsonReader(), _ExpiringLock(self._alone)
        length = memory = option_values = 0

        def forget(_: object) -> None:
            self._held -= memory

        try:
            async for chunk in chunks:
                reader.add(chunk)
                length += len(chunk)
                while reader.has_piece:
                    if self._reading > _READ_TOGETHER_BYTES:
                        await turn.acquire()
                    option_values += await self._read_piece(reader)
                    self._check_options(option_values)
                    more = length + reader.values * _VALUE_BYTES - memory
                    memory += more
                    self._reading += more
                    self._held += more
                    self._check_room(memory)
            return reader.finish() if length else None, length
        finally:
            turn.release()
            self._reading -= memory
            if memory and (task := asyncio.current_task()) is not None:
                task.add_done_callback(forget)

    async def _read_piece(self, reader: JsonReader) -> int:
        """Returns how many values it has that belong to no batch."""
        before = reader.values
        async with self._parsing:  # one piece for each round of the event loop, however many bodies are arriving
            reader.read_piece()
            await asyncio.sleep(0)
        self._limits.check("max_body_values", reader.values)
        if max(map(len, reader.path), default=0) > self._longest:
            raise ValueError(f"a list or an object in the body is over the server's limit of {self._longest} entries")
        key, levels = _open_key(reader.path), reader.path[1:]
        is_list = all(isinstance(level, list) for level in levels)
        if key in _TOKEN_KEYS and is_list and len(levels[-1]) > self._context and type(levels[-1][0]) is int:
            raise ContextLengthError(
                f"{key} has more tokens than the context length: "
                f"this model's maximum context length is {self._context} tokens"
            )
        return 0 if key in _BATCH_KEYS and (is_list or key in _NESTED_KEYS) else reader.values - before

    def _check_options(self, values: int) -> None:
        most = self._limits.max_body_values // _OPTIONS_SHARE
        if values > most:
            raise ValueError(
                f"beside its prompts, the body has more than {most} JSON values (a tenth of --max-body-values)"
            )

    def _check_room(self, own: int) -> None:
        """A body that is alone has room, or it could never be sent."""
        if self._held > max(self._limits.max_queued_bytes, own):
            raise BusyError("large requests fill the memory that they may take (--max-queued-bytes); try again later")


def _open_key(path: list[Any]) -> str | None:
    """The key of a batch, if the reader is inside its value."""
    if len(path) < 2 or not isinstance(path[0], dict):
        return None
    return next((key for key in _BATCH_KEYS if path[0].get(key) is path[1]), None)
