"""Finds and embeds a step's tokens, and copies KV pages for a fork."""
