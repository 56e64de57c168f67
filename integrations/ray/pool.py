"""The pool as its users see it: a handle, which can be passed to other actors."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import ray
from ray.util.placement_group import PlacementGroup

from integrations.ray import placement
from integrations.ray.backend import RayBackend, folder
from integrations.ray.fleet import Plan
from integrations.ray.replies import check_not_forked
from rollout.backend import BaseEngine, checks
from weight_sync import Manifest

REFUSED = (
    "init_weights_update_group",
    "update_weights_from_distributed",
    "destroy_weights_update_group",
    "begin_weight_update",
    "end_weight_update",
    "fail_weight_update",
)


class RolloutPool(BaseEngine):
    """`size` engines in Ray actors, with the methods of one `RolloutEngine`. Other keywords are the engines' options.

    `model` is a hub name or a folder. The pool reserves its own GPUs, or sits in `bundles` of your `placement_group`.
    `stats()` sums the counts, and its "actors" has each one's own, or None during its restart.
    """

    _backend: RayBackend
    keeps_adapter_apart = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        size: int,
        tokenizer: Any = None,
        *,
        placement_group: PlacementGroup | None = None,
        bundles: Sequence[int] | None = None,
        gpus_per_actor: float | None = None,
        cpus_per_actor: float = 1,
        max_restarts: int = 2,
        timeout: float = 600,
        start_timeout: float = 1800,
        **options: Any,
    ) -> None:
        model = folder("model", model, "; start from its checkpoint, then call WeightSync(model, pool).push()")
        checks.integer("size", size, 1)
        checks.integer("max_restarts", max_restarts, 0)
        checks.number("gpus_per_actor", gpus_per_actor or 0, 0, math.inf)
        checks.number("cpus_per_actor", cpus_per_actor, 0, math.inf)
        checks.number("timeout", timeout, 1, math.inf)
        checks.number("start_timeout", start_timeout, 1, math.inf)
        if options.get("lora_paths"):
            raise ValueError("a pool takes no lora_paths: pass enable_lora=True, and call load_lora_adapter")
        if bundles is not None and placement_group is None:
            raise ValueError("bundles are those of a placement_group: pass that too")
        if not ray.is_initialized():
            raise RuntimeError("call ray.init() before creating a pool")

        gpus = placement.count_gpus(gpus_per_actor, options, placement_group is not None)
        if placement_group is None:
            places = placement.reserve(size, cpus_per_actor, gpus)
        else:
            places = placement.share(placement_group, bundles, size, cpus_per_actor, gpus)
        options = options if gpus else {**options, "device": "cpu"}  # Ray may leave others' GPUs visible

        self._backend = RayBackend(Plan(model, tokenizer, options, places, max_restarts, timeout, start_timeout))

    def open_update(self, manifest: Manifest, in_flight: str = "wait") -> AbstractContextManager[Any]:
        """The receiving end of `WeightSync`."""
        check_not_forked()
        return self._backend.sender.open(manifest, in_flight)

    if not TYPE_CHECKING:  # to which it would make any name an attribute

        def __getattr__(self, name: str) -> Any:
            why = ": an actor that restarts could not repeat it. Use WeightSync(model, pool).push()"
            raise AttributeError(f"a RolloutPool has no {name}{why if name in REFUSED else ''}")
