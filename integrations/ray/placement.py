"""Where the actors sit. What can never fit is refused here, because Ray would wait for it without end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_SLACK = 1e-6  # ten tenths of a GPU are one


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    bundles: Sequence[int]  # of each actor
    cpus: float
    gpus: float
    own: bool

    def actor_options(self, index: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundles[index])
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": strategy}

    def free(self) -> None:
        if self.own:
            remove_placement_group(self.group)


def count_gpus(given: float | None, options: Mapping[str, Any], in_group: bool) -> float:
    """For each actor."""
    device = str(options.get("device") or "auto")
    ranks = (options.get("tp_size") or 1) * (options.get("dp_size") or 1)
    on_gpus = device != "cpu" and (device != "auto" or "GPU" in ray.cluster_resources())
    if given is None:
        if on_gpus and in_group:
            raise ValueError("in your placement group, say what share of a GPU an actor has, as gpus_per_actor=0.5")
        return ranks if on_gpus else 0
    if not given and on_gpus and device != "auto":
        raise ValueError(f"device is {device!r}, but gpus_per_actor is 0")
    if given and given != ranks and not given < ranks == 1:
        raise ValueError(f"gpus_per_actor must be tp_size * dp_size = {ranks}, or less if that is 1; it is {given}")
    return given


def reserve(size: int, cpus: float, gpus: float) -> Placement:
    needs = _needs(cpus, gpus)
    if not needs:
        raise ValueError("an actor with a bundle of its own needs a CPU or a GPU")
    room = sum(_fits(needs, node["Resources"]) for node in ray.nodes() if node["Alive"])
    if room < size:
        raise ValueError(f"the cluster's nodes have room for {room} actors that each need {needs}, not for {size}")
    return Placement(placement_group([needs] * size, "PACK"), range(size), cpus, gpus, own=True)


def share(group: PlacementGroup, bundles: Sequence[int] | None, size: int, cpus: float, gpus: float) -> Placement:
    bundles = list(range(size) if bundles is None else bundles)
    needs = _needs(cpus, gpus)
    if len(bundles) != size:
        raise ValueError(f"bundles has {len(bundles)} entries where {size} are needed, one for each actor")
    for index, count in Counter(bundles).items():
        if index not in range(group.bundle_count):
            raise ValueError(f"the placement group has {group.bundle_count} bundles, and none at {index!r}")
        if needs and _fits(needs, has := group.bundle_specs[index]) < count:
            raise ValueError(f"bundle {index} has {has}, which is too little for {count} actors that each need {needs}")
    return Placement(group, bundles, cpus, gpus, own=False)


def _needs(cpus: float, gpus: float) -> dict[str, float]:
    return {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}


def _fits(needs: Mapping[str, float], has: Mapping[str, float]) -> int:
    counts = {name: int(has.get(name, 0) / amount + _SLACK) for name, amount in needs.items()}
    if 0 < needs.get("GPU", 0) < 1 <= has.get("GPU", 0):  # a fraction cannot lie across two GPUs
        counts["GPU"] = int(has["GPU"]) * int(1 / needs["GPU"] + _SLACK)
    return min(counts.values())
