"""The engine's stats, and the times of syncs and handovers, for Prometheus."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from rollout.api.engine import RolloutEngine
from rollout.core.stats import EngineStats

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
_COUNTERS = {
    "generated_tokens": "Tokens drawn",
    "prefilled_tokens": "Prompt tokens computed",
    "cached_tokens": "Prompt tokens taken from the prefix cache",
    "preemptions": "Samples sent back to the queue for want of KV memory",
    "steps": "Forward passes",
    "draft_steps": "Steps that verified drafts, counted for each sample",
    "accepted_tokens": "Drafted tokens that were right",
}


class Metrics(Collector):
    def __init__(self, engine: RolloutEngine) -> None:
        self._engine = engine
        self._readings = deque([(time.monotonic(), engine.stats()["generated_tokens"])])
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._times = {
            name: Histogram(f"rollout_{name}_seconds", what, ["call"], registry=registry, buckets=_SECONDS)
            for name, what in (("sync", "Weight updates, waits included"), ("handover", "Releases and resumptions"))
        }
        for name, call in (("sync", "disk"), ("handover", "release"), ("handover", "resume")):
            self._times[name].labels(call)  # a series must exist before its first event, for `rate` to see that

    @contextmanager
    def timing(self, name: str, call: str) -> Iterator[None]:
        """A call that is refused is not counted."""
        start = time.perf_counter()
        yield
        self._times[name].labels(call).observe(time.perf_counter() - start)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        prompt_tokens = stats["cached_tokens"] + stats["prefilled_tokens"]
        held = stats["pages"]["held"] * stats["pages"]["size"]
        cached = stats["pages"]["cached"] * stats["pages"]["size"]
        usage = held / stats["max_total_tokens"]
        for name, what in _COUNTERS.items():
            yield CounterMetricFamily(f"rollout_{name}", what, stats[name])  # type: ignore[literal-required]
        for name, what, value in (
            ("tokens_per_second", "Tokens drawn, since the last scrape that is a second old", self._rate(stats)),
            ("running_samples", "Samples that have a row", stats["running"]),
            ("waiting_samples", "Samples in the queue", stats["waiting"]),
            ("kv_held_tokens", "Size of the KV pages that samples hold", held),
            ("kv_cached_tokens", "Size of the KV pages that only the prefix cache holds", cached),
            ("kv_usage_ratio", "Held KV pages over the most that the pool may grow to", usage),
            ("kv_bytes", "KV memory that is mapped", stats["bytes"]["kv_cache"]),
            ("cache_hit_ratio", "Cached prompt tokens over all", stats["cached_tokens"] / max(prompt_tokens, 1)),
            ("weight_version", "The version being served", stats["weight_version"]),
        ):
            yield GaugeMetricFamily(f"rollout_{name}", what, value)
        labels = {name: stats[name] for name in ("state", "weight_label", "device", "dtype", "attention_backend")}
        yield InfoMetricFamily("rollout_engine", "What is in effect", labels)
        yield from _for_vllm_clients(stats, usage)

    def _rate(self, stats: EngineStats) -> float:
        now, readings = time.monotonic(), self._readings
        readings.append((now, stats["generated_tokens"]))
        while now - readings[1][0] >= 1:
            readings.popleft()
        return float(readings[-1][1] - readings[0][1]) / max(now - readings[0][0], 1e-9)


def _for_vllm_clients(stats: EngineStats, usage: float) -> Iterator[Metric]:
    """TRL and prime-rl set their concurrency by these. TRL's patterns need a label."""
    for kind, name, what, value in (
        (GaugeMetricFamily, "num_requests_running", "As rollout_running_samples", stats["running"]),
        (GaugeMetricFamily, "num_requests_waiting", "As rollout_waiting_samples", stats["waiting"]),
        (GaugeMetricFamily, "kv_cache_usage_perc", "As rollout_kv_usage_ratio", usage),
        (CounterMetricFamily, "num_preemptions", "As rollout_preemptions_total", stats["preemptions"]),
    ):
        family = kind(f"vllm:{name}", what, labels=["engine"])
        family.add_metric(["0"], value)
        yield family
    config = GaugeMetricFamily(
        "vllm:cache_config_info", "The KV pool's limit", labels=["engine", "kv_cache_size_tokens"]
    )
    config.add_metric(["0", str(stats["max_total_tokens"])], 1)
    yield config
