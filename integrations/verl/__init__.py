"""verl's rollout `rollout`. verl imports this module through its entry point, and the rest when a run names it."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry


def _load_replica() -> type[RolloutReplica]:
    from integrations.verl.replica import Replica

    return Replica


_ROLLOUT_REGISTRY["rollout", "async"] = "integrations.verl.adapter.ServerAdapter"
RolloutReplicaRegistry.register("rollout", _load_replica)
