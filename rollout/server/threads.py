"""Blocking calls from the event loop. Apart from `transport`, which must load before torch does."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rollout.server.executor import large_request
from weight_sync.deadline import spawn

T = TypeVar("T")

_CALLS_A_COMMAND = 24  # each takes two threads: its own, and that of the engine's interrupt shield
_slots: defaultdict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _CALLS_A_COMMAND))


async def in_thread(work: Callable[..., T], *args: Any, **options: Any) -> T:
    """For a command. In a pool, calls that wait for the engine could crowd out one that would end them.

    So each call has a thread of its own, and a burst of one command waits only behind itself.
    """
    async with _slots[getattr(work, "__qualname__", "")]:
        return await asyncio.wrap_future(spawn(call_clearing_frames, partial(work, *args, **options)))


def call_clearing_frames(work: Callable[[], T]) -> T:
    """A sender frees its memory when it has the reply, so no traceback may keep a view of it."""
    try:
        return work()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


async def off_loop(work: Callable[..., T], *args: Any, large: bool = False) -> T:
    """For work that grows with the request or its reply. A small one is not worth a thread."""
    return await asyncio.to_thread(work, *args) if large or large_request.get() else work(*args)
