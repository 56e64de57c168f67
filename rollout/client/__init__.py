"""The engine's methods over HTTP. Nothing here imports torch."""
