"""Tensor parallelism, as the parts of a replica see it.

Every rank has the same parts (weights, KV cache, runner, decoder), each over its own shard. The engine calls those of
rank 0, the driver, and they have the workers repeat a method on their own parts. Tensors go by the `group`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from rollout.layers.sharding import Sharded
from weight_sync.manifest import Bucket
from weight_sync.transport.communicator import Communicator

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Any, P], T]  # of a part's class, such as `KVCache.grow`


class Ranks:
    """The view of a rank that drives no other: the only one, or a worker. `TPDriver` is that of a driver."""

    def __init__(self, group: Communicator | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank
        self.size = 1 if group is None else group.size

    @property
    def alive(self) -> bool:
        """False once the workers have ended, after which a call raises `ClosedError`."""
        return True

    def call(self, method: Method[P, T], /, *arguments: P.args, **options: P.kwargs) -> list[T]:
        """Each worker's result. An error among them is raised when all have answered, and ends nothing."""
        return []

    def notify(self, method: Method[P, Any], /, *arguments: P.args, **options: P.kwargs) -> None:
        """Without waiting. An error ends the engine."""

    def lockstep(
        self, method: Method[P, Any], /, *arguments: P.args, **options: P.kwargs
    ) -> AbstractContextManager[None]:
        """Around work with collectives, which the workers do by `method`. They are not told of the calls within."""
        return nullcontext()

    def waiting(self) -> AbstractContextManager[None]:
        """Around work that depends on the workers, which gives it a deadline. It may not be left half way."""
        return nullcontext()

    def scatter(self, write: Callable[[Bucket], None], tensors: Sequence[Sharded]) -> None:
        """Give each rank's shards to `write`, a method of this rank's part."""
        write([(each.name, each.tensor) for each in tensors])

    def gather(self, own: Tensor, read: Method[..., Tensor], *arguments: Any) -> list[Tensor]:
        """This rank's shard, and what the workers `read`, on the host."""
        return [own]

    def on_failure(self, report: Callable[[BaseException], None]) -> None:
        """For the failures of workers that no call would raise."""

    def close(self) -> None:
        """End the workers."""
