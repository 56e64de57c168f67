"""Runs first in each Python that the tests start, where collecting garbage takes a sixth of the time of the imports."""

import gc

_USUAL = gc.get_threshold()


def _restore(phase, info):
    """A server freezes its heap once it has loaded. Its limits are then tested with the collector that users have."""
    if gc.get_freeze_count():
        gc.set_threshold(*_USUAL)
        gc.callbacks.remove(_restore)


gc.set_threshold(50_000)
gc.callbacks.append(_restore)
