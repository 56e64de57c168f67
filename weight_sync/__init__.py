"""Moves a trainer's weights into generation engines."""

from weight_sync.sync import WeightSync

__all__ = ["WeightSync"]
