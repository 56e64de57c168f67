"""Moves a trainer's weights into generation engines."""

from weight_sync.manifest import OWN_ADAPTER, Manifest
from weight_sync.sync import WeightSync
from weight_sync.transport.fanout import Broadcaster, Listener
from weight_sync.transport.staging import BucketMeta

# Trainers need only WeightSync. The rest is for a receiver that stands for engines elsewhere, as a Ray pool does.
__all__ = ["OWN_ADAPTER", "Broadcaster", "BucketMeta", "Listener", "Manifest", "WeightSync"]
