"""Activations in FP8 (e4m3), each row with a scale of its own: the inputs of GEMMs, and the KV cache."""
