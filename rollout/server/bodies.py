"""Reads the JSON bodies of requests, within limits on each and on all of them together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from rollout.errors import ContextLengthError
from rollout.server.errors import BusyError
from rollout.server.json_reader import JsonReader
from rollout.server.settings import Limits

_VALUE_BYTES = 40  # of memory: a number, and its place in a list
_READ_TOGETHER_BYTES = 256 << 20  # of memory. Beyond it, large bodies are read one after another
_LONGEST_LIST = 1 << 19  # twice the largest vocabulary
_TOKEN_KEYS = ("input_ids", "prompt_ids", "completion_ids", "prompts", "prompt", "input", "query", "items")


class Bodies:
    """For one event loop. Only a body of more than one piece counts, so a command never waits behind a batch."""

    def __init__(self, limits: Limits, context: int) -> None:
        self._limits, self._context = limits, context
        self._longest = max(_LONGEST_LIST, context, limits.max_batch_size)
        self._reading = self._held = 0  # bytes of memory: of bodies that are arriving, and of all not yet answered
        self._parsing, self._turn = asyncio.Lock(), asyncio.Lock()

    async def read(self, chunks: AsyncIterator[bytes]) -> tuple[Any, int]:
        """The body's value and its length. Its memory counts until the calling task ends."""
        reader, length, memory, has_turn = JsonReader(), 0, 0, False

        def forget(_: object) -> None:
            self._held -= memory

        try:
            async with AsyncExitStack() as stack:
                async for chunk in chunks:
                    reader.add(chunk)
                    length += len(chunk)
                    while reader.has_piece:
                        if self._reading > _READ_TOGETHER_BYTES and not has_turn:
                            await stack.enter_async_context(self._turn)
                            has_turn = True
                        await self._read_piece(reader)
                        more = length + reader.values * _VALUE_BYTES - memory
                        memory, self._reading, self._held = memory + more, self._reading + more, self._held + more
                        self._check_room(memory)
                return reader.finish() if length else None, length
        finally:
            self._reading -= memory
            if memory and (task := asyncio.current_task()) is not None:
                task.add_done_callback(forget)

    async def _read_piece(self, reader: JsonReader) -> None:
        async with self._parsing:  # one piece for each round of the event loop, however many bodies are arriving
            reader.read_piece()
            await asyncio.sleep(0)
        self._limits.check("max_body_values", reader.values)
        if not reader.path:
            return
        root, *inner = reader.path
        if isinstance(root, dict) and inner and all(isinstance(level, list) for level in inner):
            key = next((key for key in _TOKEN_KEYS if root.get(key) is inner[0]), None)
            if key and len(inner[-1]) > self._context and type(inner[-1][0]) is int:
                raise ContextLengthError(
                    f"{key} has more tokens than the context length: "
                    f"this model's maximum context length is {self._context} tokens"
                )
        if max(map(len, reader.path)) > self._longest:
            raise ValueError(f"a list or an object in the body is over the server's limit of {self._longest} entries")

    def _check_room(self, own: int) -> None:
        """A body that is alone has room, or it could never be sent."""
        if self._held > max(self._limits.max_queued_bytes, own):
            raise BusyError("large requests fill the memory that they may take (--max-queued-bytes); try again later")
