"""Paged attention, for prefill and for decode."""
