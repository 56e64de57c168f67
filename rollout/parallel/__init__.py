"""Tensor parallelism. Rank 0 leads: it schedules and draws, and its followers hold no request."""
