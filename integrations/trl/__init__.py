"""TRL's trainers, generating with this engine. docs/trl.md is the manual."""

from integrations.trl.asynchronous import allow_without_vllm
from integrations.trl.seams import rollout_func, use_rollout

__all__ = ["rollout_func", "use_rollout"]

allow_without_vllm()
