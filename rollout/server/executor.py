"""The threads on which long prompts and images are read, before the engine's queue knows of their request."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

large_request = ContextVar("large_request", default=False)
"""Whether the present request's body is so large that walking it would hold up the others."""

pending_samples = ContextVar("pending_samples", default=1)
"""How many samples the present request's next job stands for."""


class CountingExecutor(ThreadPoolExecutor):
    """The event loop's default executor, so it sees every `asyncio.to_thread`, the engine's too."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="rollout-reader")
        self.samples = 0  # of the requests that are being read, or wait for that

    def submit(self, work: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        """The event loop calls it, in the request's context."""
        count, loop = pending_samples.get(), asyncio.get_running_loop()
        pending_samples.set(1)

        def forget() -> None:
            self.samples -= count

        def done(_: object) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(forget)

        future = super().submit(work, *args, **options)
        self.samples += count
        future.add_done_callback(done)
        return future
