"""An engine in another process, as its sender sees it. Only descriptions pass through here, never a tensor."""

import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

from weight_sync.deadline import finish, spawn
from weight_sync.manifest import read_dtype
from weight_sync.transport.staging import Dtypes

Json = dict[str, Any]


class Channel(Protocol):
    """What a client lends to WeightSync."""

    url: str

    def call(self, method: str, path: str, body: Json | None = None) -> Any: ...

    def events(self, path: str, body: Json) -> Generator[Json, None, None]: ...


class Server(NamedTuple):
    channel: Channel
    id: str  # new at each start
    dtype: str
    wide: list[str]  # the names that it keeps in fp32
    tied: list[str]  # the names that stand for one matrix
    gpu: str | None
    machine: str
    sender_address: str  # where our requests come from
    links: list[str]  # the names of those that are open, whoever holds them
    cumem: bool | None  # NCCL's setting there; None while it can still follow a sender's

    @property
    def dtypes(self) -> Dtypes:
        return Dtypes(read_dtype("the engine", self.dtype), frozenset(self.wide))


def ask(channel: Channel, seconds: float) -> Callable[[], Server]:
    """Start the request, and return what waits for its answer."""
    call = spawn(channel.call, "GET", "/weight_sync")

    def answer() -> Server:
        [facts] = finish([call], seconds, f"a request to {channel.url}")
        return Server(channel, *(facts.get(name) for name in Server._fields[1:]))

    return answer


class Lease:
    """A block on the server that lasts until it is closed, or until this process ends."""

    def __init__(self, channel: Channel, seconds: float) -> None:
        self.channel, self._seconds = channel, seconds
        self.name = ""  # once it is open
        self._dropped = False
        self._drop: SimpleQueue[object] = SimpleQueue()

    def open(self, path: str, body: Json) -> Future[Json]:
        """Its result is the first event. Apart from the constructor, so that the owner can note the lease first."""
        opened: Future[Json] = Future()
        spawn(
            _keep_open, weakref.ref(self, self._drop.put), partial(self.channel.events, path, body), opened, self._drop
        )
        return opened

    def close(self) -> None:
        """Returns when the server has left the block, if it still answers."""
        if self.name and not self._dropped:
            with suppress(Exception):
                finish([spawn(self.channel.call, "DELETE", f"/holds/{self.name}")], min(self._seconds, 10), "closing")
        self.drop()

    def drop(self) -> None:
        self._drop.put(None)
        self._dropped = True


def _keep_open(
    lease: weakref.ref[Lease],
    connect: Callable[[], Generator[Json, None, None]],
    opened: Future[Json],
    drop: SimpleQueue[object],
) -> None:
    """Until the lease is dropped, or its owner forgets it."""
    try:
        with closing(connect()) as events:
            first = next(events, None)
            if first is None:
                raise ConnectionError("the server has ended a request without an answer")
            owner = lease()
            if owner is not None:
                owner.name = str(first["hold"])
            del owner
            opened.set_result(first)
            drop.get()
    except BaseException as error:
        if not opened.done():
            opened.set_exception(error)
