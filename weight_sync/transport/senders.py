"""How one push tells its servers of each packed bucket, and learns that they have copied it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from weight_sync.deadline import finish, spawn
from weight_sync.transport.broadcast import BroadcastGroup
from weight_sync.transport.control_socket import ControlSocket
from weight_sync.transport.remote import Lease

UPDATES = "/weight_sync/updates"
_LOADING = "loading a bucket of weights"


class BucketSender(ABC):
    def __init__(self, updates: Sequence[Lease], links: Sequence[Lease], seconds: float) -> None:
        """Each server has an update and a link."""
        self._updates, self._links, self._seconds = updates, links, seconds

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether a server may be waiting for this sender."""

    @abstractmethod
    def send(self, slot: int, names: list[str], bucket: Tensor) -> None: ...

    @abstractmethod
    def settle(self, slot: int) -> None:
        """Wait until the buffer may be packed again."""

    def commit(self, version: int | str | None) -> int:
        self._end()
        calls = [_post(update, "commit", {"version": version}) for update in self._updates]
        return int(finish(calls, self._seconds, "the commit")[0]["version"])

    def _end(self) -> None:
        self.settle(0)
        self.settle(1)


class HttpBucketSender(BucketSender):
    """A request for each bucket. With a group, the bucket is broadcast meanwhile."""

    def __init__(
        self, updates: Sequence[Lease], links: Sequence[Lease], seconds: float, group: BroadcastGroup | None = None
    ) -> None:
        super().__init__(updates, links, seconds)
        self._group = group
        self._pending: list[list[Future[Any]]] = [[], []]  # by buffer

    @property
    def busy(self) -> bool:
        return any(self._pending)

    def send(self, slot: int, names: list[str], bucket: Tensor) -> None:
        if self._group is not None:  # two requests could overtake each other, and broadcasts cannot
            self.settle(1 - slot)
        self._pending[slot] = [
            _post(update, "buckets", {"link": link.name, "slot": slot, "names": names})
            for update, link in zip(self._updates, self._links, strict=True)
        ]
        if self._group is not None:
            self._pending[slot].append(spawn(self._group.broadcast, [bucket]))

    def settle(self, slot: int) -> None:
        finish(self._pending[slot], self._seconds, _LOADING)
        self._pending[slot] = []


class SocketBucketSender(BucketSender):
    """One request makes the server answer the control socket. Its reply carries the error, if there is one."""

    def __init__(
        self, updates: Sequence[Lease], links: Sequence[Lease], seconds: float, control: ControlSocket
    ) -> None:
        super().__init__(updates, links, seconds)
        self._control = control
        self._unanswered: deque[int] = deque()
        self._answering: Future[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._answering is not None

    def send(self, slot: int, names: list[str], bucket: Tensor) -> None:
        if self._answering is None:
            self._answering = _post(self._updates[0], "bell", {"link": self._links[0].name})
            self._answering.add_done_callback(lambda call: self._control.close() if call.exception() else None)
        with self._explained():
            self._control.send([slot, names], self._seconds)
        self._unanswered.append(slot)

    def settle(self, slot: int) -> None:
        with self._explained():
            while slot in self._unanswered:
                self._control.receive(self._seconds)
                self._unanswered.popleft()

    def _end(self) -> None:
        super()._end()
        if self._answering is not None:
            with self._explained():
                self._control.send(None, self._seconds)
            self._answering = None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise TimeoutError(f"{_LOADING} did not finish within {self._seconds:g} s") from None
        except ConnectionError:
            assert self._answering is not None
            finish([self._answering], self._seconds, _LOADING)
            raise


def _post(update: Lease, action: str, body: dict[str, Any]) -> Future[Any]:
    return spawn(update.channel.call, "POST", f"{UPDATES}/{update.name}/{action}", body)
