"""The Ray actor to which verl's agent loops send their requests. It relays them to the worker that has the engine."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

from ray.actor import ActorHandle
from verl.workers.rollout.replica import TokenOutput

from integrations.verl.adapter import Outcome, ServerAdapter

_POLL_SECONDS = 0.01


def call_adapter(worker: Any, method: str, *arguments: Any) -> Any:
    """For `__ray_call__`, the only way to run our code in verl's worker."""
    return attrgetter(method)(ServerAdapter.current)(*arguments)


class Server:
    """`__ray_call__` cannot await, so this polls. One call carries all that has arrived, and all that has ended."""

    def __init__(self, workers: Sequence[ActorHandle]) -> None:
        self._workers = workers
        self._keys = count()
        self._unsent: dict[int, Mapping[str, Any]] = {}
        self._replies: dict[int, asyncio.Future[Outcome]] = {}
        self._polling: asyncio.Task[None] | None = None
        self._open = asyncio.Event()
        self._open.set()

    async def generate(self, request_id: str, **request: Any) -> TokenOutput:
        """`request_id` has done its work in verl's load balancer, and need not be unique."""
        while not self._open.is_set():
            await self._open.wait()
        key = next(self._keys)
        self._unsent[key] = request
        self._replies[key] = reply = asyncio.get_running_loop().create_future()
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        outcome = await asyncio.shield(reply)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _poll(self) -> None:
        while self._replies:
            await asyncio.sleep(_POLL_SECONDS)
            requests, self._unsent = self._unsent, {}
            try:
                # Every call aborts while the gate is shut, since a request may be on its way into the engine.
                ended = await self._call(self._workers[0], "exchange", requests, not self._open.is_set())
            except Exception as error:  # the worker has died, say
                ended, self._unsent = dict.fromkeys(self._replies, error), {}
            for key in ended.keys() & self._replies.keys():
                self._replies.pop(key).set_result(ended[key])

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Returns once every request has the tokens that it has got to. New ones wait for `resume_generation`."""
        if reject_request:
            raise ValueError("rollout.name=rollout does not support reject_request")
        self._open.clear()
        if self._polling is not None:
            await self._polling

    async def resume_generation(self) -> None:
        self._open.set()

    async def sleep(self) -> None:
        await self._on_every_rank("sleep")

    async def wake_up(self) -> None:
        await self._on_every_rank("engine.resume_memory_occupation")

    async def clear_kv_cache(self) -> None:
        await self._on_every_rank("engine.flush_cache")

    async def start_profile(self, **_: Any) -> None:
        """verl calls this whenever it profiles a step, and leaves it to `rollout.profiler.enable`, which is refused."""

    async def stop_profile(self) -> None:
        """See `start_profile`."""

    async def _on_every_rank(self, method: str) -> None:
        await asyncio.gather(*(self._call(worker, method) for worker in self._workers))

    @staticmethod
    async def _call(worker: ActorHandle, method: str, *arguments: Any) -> Any:
        return await worker.__ray_call__.remote(call_adapter, method, *arguments)
