"""An `awake()` block on a server. Its lease there lasts as long as a stream here."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

from rollout.client.connection import Connection


class _ClosingExit:
    """`__exit__`, as an object that only the `with` statement holds, and whose end closes the stream.

    Ctrl-C can come before the first line of an `__exit__`. A notebook then keeps the traceback, and the block with it.
    """

    def __get__(self, block: Awake | None, owner: type[Awake]) -> Callable[..., None]:
        if block is None:
            return owner.leave
        leave = partial(block.leave)
        if block.hold is None:  # the statement looks it up before it enters; a debugger may at any time
            weakref.finalize(leave, block.stream.close)
        return leave


class Awake:
    __exit__ = _ClosingExit()

    def __init__(self, client: object, http: Connection) -> None:
        """A client that is collected ends its connection, so the block keeps it."""
        self._client = client
        self._http = http
        self.stream = http.prepare_stream("/awake")
        self.hold: str | None = None

    def __enter__(self) -> None:
        try:
            self.hold = self._http.first_event(self.stream)["hold"]
        except BaseException:
            self.stream.close()
            raise

    def leave(self, *exception: object) -> None:
        """Returns when the server has left the block. A forked child leaves its parent's block open."""
        try:
            if self._http.is_usable:
                self._http.call("DELETE", f"/holds/{self.hold}")
        finally:
            self.stream.close()
