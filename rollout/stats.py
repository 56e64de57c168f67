"""What `RolloutEngine.stats` reports. Counts are sums over the replicas."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from rollout.config import EngineOptions
from rollout.control import Control
from rollout.models.weights import Weights
from rollout.replica import Replica
from rollout.start import Parts
from weight_sync.manifest import dtype_name


def snapshot(parts: Parts, control: Control, options: EngineOptions) -> dict[str, Any]:
    spec, weights, state, runner = parts.spec, parts.copies[0], parts.loop.state, parts.loop.replicas[0].runner
    waiting = parts.loop.waiting  # first, because samples move on from there meanwhile
    replicas = [*map(_counts, parts.loop.replicas, parts.copies)]
    total = _sum(replicas)
    total["pages"]["size"] = runner.cache.page_size
    mixture, scorer = None if spec.decoder is None else spec.decoder.mixture, weights.scorer
    return {
        "state": state.name,
        "paused": state.paused,
        "updating": control.updating,
        "released": sorted(state.released),
        "weight_version": control.versions.current,
        "weight_label": control.versions.label(control.versions.current),
        "waiting": waiting,
        **total,
        "replicas": replicas,
        "model_type": spec.config.model_type,
        "architectures": spec.config.architectures,
        "model_impl": "transformers" if spec.decoder is None else "rollout",
        "task": spec.task,
        "scores": spec.scores,
        "images": spec.sees_images,
        "adapters": list(weights.adapters.named),
        "tied": weights.tied,
        "tied_weights": weights.tied_names,
        "fp32_weights": weights.wide_names,
        "vocab_size": spec.vocab_size,
        "routed_experts_per_token": 0 if mixture is None else len(mixture.layers) * mixture.chosen,
        "pooled_size": spec.text.hidden_size if spec.task == "encode" else 0 if scorer is None else len(scorer.weight),
        "device": str(runner.device),
        "deterministic": options.deterministic,
        "tp_size": options.tp_size,
        "dp_size": options.dp_size,
        "dtype": dtype_name(weights.dtype),
        "context_length": parts.context,
        "attention_backend": runner.backend,
        "graph_sizes": list(runner.graph_sizes),
    }


def _counts(replica: Replica, weights: Weights) -> dict[str, Any]:
    """Bytes are those of the replica's rank 0."""
    scheduler, pool, cache = replica.scheduler, replica.scheduler.pool, replica.runner.cache
    return {
        "running": scheduler.running,
        **dataclasses.asdict(scheduler.counters),
        "pages": {"total": pool.size, "held": pool.held, "cached": pool.cached},
        "bytes": {
            "weights": weights.mapped,
            "kv_cache": cache.region.mapped,
            "workspace": replica.runner.workspace.mapped,
        },
        "max_total_tokens": cache.max_pages * cache.page_size,
        "max_running_requests": scheduler.max_running,
    }


def _sum(parts: Sequence[Any]) -> Any:
    return {key: _sum([part[key] for part in parts]) for key in parts[0]} if isinstance(parts[0], dict) else sum(parts)
