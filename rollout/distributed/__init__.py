"""Tensor parallelism. Rank 0, the driver, schedules and samples; the workers compute their shards."""
