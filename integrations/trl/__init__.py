"""TRL's GRPOTrainer and RLOOTrainer, generating with this engine. docs/trl.md is the manual."""

from integrations.trl.seams import rollout_func, use_rollout

__all__ = ["rollout_func", "use_rollout"]
