"""Agreement among the trainer's ranks, through its store: that needs no device, and every wait has a deadline."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

T = TypeVar("T")

_ERRORS: list[type[Exception]] = [ValueError, TimeoutError, ConnectionError, RuntimeError]


class Ranks:
    def __init__(self, together: bool, seconds: float) -> None:
        together = together and dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        self._seconds = seconds

    def agree(self, attempt: Callable[[], T], combine: Callable[[list[T]], Any]) -> Any:
        """Every rank gets the combination of all ranks' JSON results. If one fails, all raise."""
        if self.count == 1:
            return combine([attempt()])
        try:
            report = {"value": attempt()}
        except Exception as error:
            kind = next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
            self._exchange({"error": f"rank {self.rank}: {error}", "kind": kind}, combine)
            raise
        verdict = self._exchange(report, combine)
        if "error" in verdict:
            raise _ERRORS[verdict["kind"]](verdict["error"])
        return verdict["value"]

    def _exchange(self, report: dict[str, Any], combine: Callable[[list[T]], Any]) -> dict[str, Any]:
        store = PrefixStore("weight_sync", dist.distributed_c10d._get_default_store())
        turn = store.add(f"turns/{self.rank}", 1)
        keys = [f"{turn}/{rank}" for rank in range(self.count)]
        store.set(keys[self.rank], json.dumps(report))
        try:
            store.wait(keys if self.rank == 0 else [f"{turn}/verdict"], timedelta(seconds=self._seconds))
        except dist.DistError as error:
            late = "some rank" if self.rank == 0 else "rank 0"
            raise TimeoutError(
                f"{late} did not get through push() within {self._seconds:g} s. Every rank must call it; "
                "one that pushes alone needs WeightSync(..., all_ranks=False)"
            ) from error
        if self.rank == 0:
            reports = [json.loads(value) for value in store.multi_get(keys)]
            failed = next((report for report in reports if "error" in report), None)
            for key in (*keys, f"{turn - 1}/verdict"):  # all have read that, or they would not have reported
                store.delete_key(key)
            store.set(f"{turn}/verdict", json.dumps(failed or {"value": combine([r["value"] for r in reports])}))
        verdict: dict[str, Any] = json.loads(store.get(f"{turn}/verdict"))
        return verdict
