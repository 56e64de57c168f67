"""Matrices in 8 or 4 bits, multiplied by inputs that are not quantised."""
