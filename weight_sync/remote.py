"""An engine in another process, as its sender sees it. Only descriptions pass through here, never a tensor."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from weight_sync.deadline import finish, spawn
from weight_sync.manifest import read_dtype
from weight_sync.staging import Dtypes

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

    @property
    def dtypes(self) -> Dtypes:
        return Dtypes(read_dtype("the engine", self.dtype), frozenset(self.wide))


def ask(channel: Channel, seconds: float) -> Callable[[], Server]:
    """Start the request, and return what waits for its answer."""
    call = spawn(channel.call, "GET", "/weight_sync")

    def answer() -> Server:
        [facts] = finish([call], seconds, f"a request to {channel.url}")
        return Server(channel, *(facts[name] for name in Server._fields[1:]))

    return answer


class Hold:
    """A block on the server that lasts until it is closed, or until this process ends."""

    def __init__(self, channel: Channel, path: str, body: Json, seconds: float) -> None:
        self.channel, self._seconds = channel, seconds
        self._events: Generator[Json, None, None] | None = None
        self._dropped = False
        self.opened = spawn(self._open, path, body)  # its result is the first event

    def _open(self, path: str, body: Json) -> Json:
        events = self.channel.events(path, body)
        self._events = events
        if (first := next(events, None)) is None:
            raise ConnectionError(f"{self.channel.url} ended {path} without an answer")
        return first

    @property
    def name(self) -> str:
        return str(self.opened.result()["hold"])

    def close(self) -> None:
        """Returns when the server has left the block, if it still answers."""
        if not self._dropped and self.opened.done() and self.opened.exception() is None:
            with suppress(Exception):
                finish([spawn(self.channel.call, "DELETE", f"/holds/{self.name}")], min(self._seconds, 10), "closing")
        self.drop()

    def drop(self) -> None:
        self._dropped = True
        self.opened.add_done_callback(lambda _: self._events.close() if self._events else None)
