"""The generation engine for RL training of language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollout.errors import OutOfMemoryError, StateError
from rollout.results import Rollouts

if TYPE_CHECKING:
    from rollout.engine import RolloutEngine

__all__ = ["OutOfMemoryError", "RolloutEngine", "Rollouts", "StateError"]


def __getattr__(name: str) -> Any:
    # The engine brings torch and transformers, which take seconds to import.
    if name == "RolloutEngine":
        return import_module("rollout.engine").RolloutEngine
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")
