"""A pool of engines in Ray actors. docs/ray.md is the manual."""

from integrations.ray.pool import RolloutPool

__all__ = ["RolloutPool"]
