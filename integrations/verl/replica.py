"""One replica as verl's trainer sees it."""

from typing import Any

import ray
from verl.workers.rollout.replica import RolloutReplica

from integrations.verl.server import Server

_MAX_CONCURRENCY = 1 << 20  # requests that wait at a shut gate must never leave the call that opens it without a place


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        """The engine is running already, in the workers."""
        server: Any = ray.remote(Server).options(num_cpus=0, max_concurrency=_MAX_CONCURRENCY).remote(self.workers)
        await server.__ray_ready__.remote()
        self.servers = [server]
        self._server_handle = server
        self._server_address = f"rollout_replica_{self.replica_rank}"  # the load balancer's key: nothing speaks HTTP

    async def init_colocated(self, resource_pool: Any) -> None:
        await self.init_standalone()

    async def init_standalone(self) -> None:
        role = "a reward model" if self.is_reward_model else "a teacher" if self.is_teacher_model else None
        raise ValueError(
            "rollout.name=rollout generates only inside the actor's own workers, so it does not support "
            + (role or "a standalone rollout")
        )
