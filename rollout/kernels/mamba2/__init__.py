"""Mamba-2's selective scan."""
