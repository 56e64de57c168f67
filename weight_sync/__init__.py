"""Moves a trainer's weights into generation engines."""

from weight_sync.fanout import Broadcaster, Listener, Parcel
from weight_sync.manifest import Manifest
from weight_sync.sync import WeightSync

# Trainers need only WeightSync. The rest is for a receiver that stands for engines elsewhere, as a Ray pool does.
__all__ = ["Broadcaster", "Listener", "Manifest", "Parcel", "WeightSync"]
