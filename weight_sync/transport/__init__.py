"""Carries buckets to engines in other processes, by shared memory or by broadcast."""
