"""Attention over a prefix tree, with its gradient, for the trainer's pass."""
