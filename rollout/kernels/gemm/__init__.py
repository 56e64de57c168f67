"""Triton GEMMs with fused epilogues. Their torch reference is `layers.reference`."""
