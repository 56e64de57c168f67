"""Blocking calls from the event loop. Apart from `transport`, which must load before torch does."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from weight_sync.deadline import spawn

T = TypeVar("T")


async def in_thread(work: Callable[..., T], *args: Any, **options: Any) -> T:
    """A thread for each call: in a pool, calls that wait for the engine could crowd out one that would end them."""
    return await asyncio.wrap_future(spawn(partial(work, *args, **options)))
