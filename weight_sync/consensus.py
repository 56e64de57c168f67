"""Agreement among the trainer's ranks, through its store: that needs no device, and every wait has a deadline.

The keys are few and are overwritten, so the store does not grow:
- `round` numbers the rounds. Whoever moves it first ends one: rank 0 by one, once it has written the `verdict`, or a
  rank that gives up by two. So all ranks see the same end, and one that missed a round finds the next.
- `report/R` is what rank R brings, and `at/R` the round at which it is waiting.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

T = TypeVar("T")

_ERRORS: list[type[Exception]] = [ValueError, TimeoutError, ConnectionError, RuntimeError]
_NOWHERE = "none"


class RankConsensus:
    """For the rounds of one push."""

    def __init__(self, store: Store | None, rank: int, count: int, seconds: float) -> None:
        self.rank, self.count, self._seconds = rank, count, seconds
        self._store: Any = None if store is None else PrefixStore("weight_sync", store)
        self._rounds = 0
        self._next: int | None = None

    @classmethod
    def find(cls, together: bool, seconds: float) -> "RankConsensus":
        if together and dist.is_available() and dist.is_initialized():
            return cls(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size(), seconds)
        return cls(None, 0, 1, seconds)

    def agree(self, attempt: Callable[[], T], combine: Callable[[list[T]], Any]) -> Any:
        """Every rank gets the combination of all ranks' JSON results. If one fails, or `combine` does, all raise."""
        if self.count == 1:
            return combine([attempt()])
        try:
            report = {"value": attempt()}
        except Exception as error:
            with suppress(TimeoutError, ConnectionError):
                self._run_round(_failure(error, f"rank {self.rank}: "), combine)
            raise
        verdict = self._run_round(report, combine)
        if "error" in verdict:
            raise _ERRORS[verdict["kind"]](verdict["error"])
        return verdict["value"]

    def _run_round(self, report: dict[str, Any], combine: Callable[[list[T]], Any]) -> dict[str, Any]:
        store = self._store
        try:
            number = self._current_round() if self._next is None else self._next
            self._next, self._rounds = number + 1, self._rounds + 1
            store.set(f"report/{self.rank}", json.dumps({**report, "round": self._rounds}))
            try:
                store.set(f"at/{self.rank}", str(number))
                return self._await_verdict(number, combine)
            except BaseException:
                self._move(number, 2)  # or the others would go on with the report of a rank that has left
                raise
            finally:
                store.set(f"at/{self.rank}", _NOWHERE)
        except dist.DistError as error:
            raise ConnectionError(f"the ranks' store is gone, as a rule with rank 0: {error}") from None

    def _await_verdict(self, number: int, combine: Callable[[list[T]], Any]) -> dict[str, Any]:
        def ended() -> bool:
            if self.rank == 0 and not self._absent(number):
                reports = self._store.multi_get([f"report/{rank}" for rank in range(self.count)])
                self._store.set("verdict", json.dumps(_judge([*map(json.loads, reports)], combine)))
                self._move(number, 1)
            return self._current_round() != number

        why = "another rank has given up on this push(), or was interrupted"
        if not _poll(ended, self._seconds):
            why = f"rank {(self._absent(number) or [0])[0]} did not get through push() within {self._seconds:g} s"
        if self._move(number, 2) != number + 1:
            raise TimeoutError(
                f"{why}. Every rank must call it; one that pushes alone needs WeightSync(..., all_ranks=False)"
            )
        verdict: dict[str, Any] = json.loads(self._store.get("verdict"))
        if self.rank == 0:  # its process may hold the store, and may be about to end
            _poll(lambda: len(self._absent(number)) == self.count - 1, self._seconds)
        return verdict

    def _current_round(self) -> int:
        return int(self._store.compare_set("round", "", "0"))

    def _move(self, number: int, by: int) -> int:
        """End the round, unless it has ended. Returns the number as it then is."""
        return int(self._store.compare_set("round", str(number), str(number + by)))

    def _absent(self, number: int) -> list[int]:
        keys = [f"at/{rank}" for rank in range(self.count)]
        if self._store.check(keys):
            places = self._store.multi_get(keys)
        else:  # reading a key that was never set would block
            places = [self._store.compare_set(key, "", _NOWHERE) for key in keys]
        return [rank for rank, place in enumerate(places) if place.decode() != str(number)]


def _judge(reports: list[dict[str, Any]], combine: Callable[[list[T]], Any]) -> dict[str, Any]:
    failed = [report for report in reports if "error" in report]
    if failed:
        return failed[0]
    if len({report["round"] for report in reports}) > 1:
        return _failure(RuntimeError("the ranks are in different pushes: each must make the same ones, one at a time"))
    try:
        return {"value": combine([report["value"] for report in reports])}
    except Exception as error:
        return _failure(error)


def _failure(error: Exception, origin: str = "") -> dict[str, Any]:
    kind = next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
    return {"error": origin + (str(error) or type(error).__name__), "kind": kind}


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    """The store's own wait would keep its other users out, and Ctrl-C too."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > seconds:
            return False
        time.sleep(min(0.0002 + waited / 50, 0.05))
    return True
