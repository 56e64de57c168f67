"""What `RolloutEngine.stats` reports. Counts are sums over the replicas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from rollout.common.options import EngineOptions
from rollout.core.replica import Replica
from rollout.core.start import Parts
from rollout.models.parameters import Weights
from rollout.weights.update import Versions
from weight_sync.manifest import dtype_name


class ReplicaStats(TypedDict):
    running: int
    steps: int
    generated_tokens: int
    prefilled_tokens: int
    cached_tokens: int
    preemptions: int
    draft_steps: int
    accepted_tokens: int
    pages: dict[str, int]
    bytes: dict[str, int]
    max_total_tokens: int
    max_running_requests: int


class EngineStats(ReplicaStats):
    state: str
    paused: bool
    updating: bool
    released: list[str]
    weight_version: int
    weight_label: str
    waiting: int
    replicas: list[ReplicaStats]
    model_type: str
    architectures: list[str] | None
    model_impl: str
    task: str
    scores: bool
    images: bool
    videos: bool
    audio: bool
    adapters: list[str]
    tied: bool
    tied_weights: list[str]
    fp32_weights: list[str]
    vocab_size: int
    routed_experts_per_token: int
    pooled_size: int
    device: str
    deterministic: bool
    tp_size: int
    dp_size: int
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    context_length: int
    attention_backend: str
    graph_sizes: list[int]


def snapshot(parts: Parts, versions: Versions, options: EngineOptions) -> EngineStats:
    spec = parts.spec
    weights = parts.copies[0]
    state = parts.loop.state
    runner = parts.loop.replicas[0].runner
    waiting = parts.loop.waiting  # first, because samples move on from there meanwhile
    replicas = [*map(_counts, parts.loop.replicas, parts.copies)]
    total: ReplicaStats = _sum(replicas)
    total["pages"]["size"] = runner.cache.page_size
    scorer = weights.scorer
    return {
        "state": state.name,
        "paused": state.paused,
        "updating": state.updating,
        "released": sorted(state.released),
        "weight_version": versions.current,
        "weight_label": versions.label(versions.current),
        "waiting": waiting,
        **total,
        "replicas": replicas,
        "model_type": spec.config.model_type,
        "architectures": spec.config.architectures,
        "model_impl": "transformers" if spec.decoder is None else "rollout",
        "task": spec.task,
        "scores": spec.scores,
        "images": "image" in spec.modalities,
        "videos": "video" in spec.modalities,
        "audio": "audio" in spec.modalities,
        "adapters": list(weights.adapters.named),
        "tied": weights.tied,
        "tied_weights": weights.tied_names,
        "fp32_weights": weights.fp32_names,
        "vocab_size": spec.vocab_size,
        "routed_experts_per_token": 0 if spec.routes is None else spec.routes[0] * spec.routes[1],
        "pooled_size": spec.text.hidden_size if spec.task == "encode" else 0 if scorer is None else len(scorer.weight),
        "device": str(runner.device),
        "deterministic": options.deterministic,
        "tp_size": options.tp_size,
        "dp_size": options.dp_size,
        "dtype": dtype_name(weights.dtype),
        "quantization": weights.quantization,
        "kv_cache_dtype": options.kv_cache_dtype,
        "context_length": parts.context,
        "attention_backend": runner.backend,
        "graph_sizes": list(runner.graph_sizes),
    }


def _counts(replica: Replica, weights: Weights) -> ReplicaStats:
    """Bytes are those of the replica's rank 0."""
    scheduler = replica.scheduler
    pool = replica.scheduler.pool
    cache = replica.runner.cache
    return {
        "running": scheduler.running,
        "steps": scheduler.counters.steps,
        "generated_tokens": scheduler.counters.generated_tokens,
        "prefilled_tokens": scheduler.counters.prefilled_tokens,
        "cached_tokens": scheduler.counters.cached_tokens,
        "preemptions": scheduler.counters.preemptions,
        "draft_steps": scheduler.counters.draft_steps,
        "accepted_tokens": scheduler.counters.accepted_tokens,
        "pages": {"total": pool.size, "held": pool.held, "cached": pool.cached},
        "bytes": {
            "weights": weights.mapped,
            "kv_cache": sum(each.region.mapped for each in replica.runner.caches.present),
            "workspace": replica.runner.workspace.mapped,
        },
        "max_total_tokens": cache.max_pages * cache.page_size,
        "max_running_requests": scheduler.max_running,
    }


def _sum(parts: Sequence[Any]) -> Any:
    return {key: _sum([part[key] for part in parts]) for key in parts[0]} if isinstance(parts[0], dict) else sum(parts)
