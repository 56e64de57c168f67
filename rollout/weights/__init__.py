"""How weights get into an engine: checkpoints, the loader, and updates."""
