"""How callers wait for a request: blocking or in an event loop, for the whole or for a stream."""

from __future__ import annotations

import asyncio
import queue
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from rollout.common.request import Request
from rollout.core.loop import Loop
from rollout.core.seeds import rank

_BAR_AFTER_SECONDS = 2.0
_BAR_EVERY_SECONDS = 0.2


class Chunks(NamedTuple):
    """How a stream's items are made. An event is a sample's `Progress` or, `by_group`, the samples of a group."""

    render: Callable[[Any], Any]  # None skips the event
    by_group: bool = False
    coalesce: bool = False  # under load, or to a reader that has fallen behind, not every `Progress` is given


@contextmanager
def _running(loop: Loop, request: Request) -> Iterator[None]:
    """However the caller stops waiting (Ctrl-C, cancellation, a dropped stream), the samples stop too."""
    try:
        yield
    finally:
        loop.cancel(request)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is closed, or a logger's stand-in that can only write
        return False


def _bar(request: Request) -> Iterator[float | None]:
    """Yields how long to wait before the next look, and shows a progress bar on long calls to a terminal."""
    if not (_on_terminal() and rank() == 0):
        while True:
            yield None
    yield _BAR_AFTER_SECONDS
    from tqdm import tqdm

    with tqdm(total=len(request.samples), initial=request.finished, desc="rollout", unit="sample", leave=False) as bar:
        while True:
            yield _BAR_EVERY_SECONDS
            bar.update(request.finished - bar.n)
            bar.refresh()


def wait(loop: Loop, request: Request) -> None:
    # Not on the future, whose lock an interrupt could leave held against the engine's thread.
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()
    request.future.add_done_callback(lambda _: ended.put(None))
    with _running(loop, request):
        loop.submit(request)
        for seconds in _bar(request):
            with suppress(queue.Empty):
                ended.get(timeout=seconds)
                break
    request.future.result()


async def async_wait(loop: Loop, request: Request) -> None:
    ended = asyncio.wrap_future(request.future)  # before the engine's thread knows the future, as in `wait`
    try:
        with _running(loop, request):
            loop.submit(request)
            await ended
    finally:
        ended.cancel()


def _take(events: queue.SimpleQueue[Any] | asyncio.Queue[Any], first: Any, coalesce: bool) -> list[Any]:
    if not coalesce:
        return [first]
    taken = [first]
    while not events.empty():
        taken.append(events.get_nowait())
    return list({event and event.sample: event for event in taken}.values())


def _subscribe(request: Request, put: Callable[[Any], None], chunks: Chunks) -> None:
    """None ends the events."""
    if chunks.by_group:
        request.on_group = put
    else:
        request.listener, request.paced = put, chunks.coalesce
    request.future.add_done_callback(lambda _: put(None))


def stream(loop: Loop, request: Request, chunks: Chunks, keep: object) -> Iterator[Any]:
    """The request starts now, not at the first `next`. Until the stream ends, `keep` stays alive."""
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    _subscribe(request, events.put, chunks)

    def follow(_: object) -> Iterator[Any]:
        with _running(loop, request):
            loop.submit(request)
            yield None  # taken below: only a started generator cleans up when it is dropped
            taken: list[Any] = []
            while None not in taken:
                taken = _take(events, events.get(), chunks.coalesce)
                yield from filter(None, map(chunks.render, filter(None, taken)))
        request.future.result()

    followed = follow(keep)
    next(followed)
    return followed


async def async_stream(loop: Loop, request: Request, chunks: Chunks, keep: object) -> AsyncIterator[Any]:
    events: asyncio.Queue[Any] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()

    def put(event: Any) -> None:
        with suppress(RuntimeError):  # the event loop has closed
            event_loop.call_soon_threadsafe(events.put_nowait, event)

    _subscribe(request, put, chunks)

    async def follow(_: object) -> AsyncIterator[Any]:
        with _running(loop, request):
            loop.submit(request)
            yield None  # as in `stream`
            taken: list[Any] = []
            while None not in taken:
                taken = _take(events, await events.get(), chunks.coalesce)
                for chunk in filter(None, map(chunks.render, filter(None, taken))):
                    yield chunk
        request.future.result()

    followed = follow(keep)
    await anext(followed)
    return followed
