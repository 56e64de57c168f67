"""Builds an engine's parts from a model and options. Whatever can be refused is refused before memory is taken."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollout import checks
from rollout.attention import choose_backend
from rollout.calls.seeds import derive
from rollout.config import EngineOptions
from rollout.loop import Loop
from rollout.models.checkpoint import Checkpoint
from rollout.models.shared import SharedWeights
from rollout.models.spec import ModelSpec, read_spec
from rollout.models.weights import EMBEDDING, Weights
from rollout.runner.cache import KVCache
from rollout.runner.runner import Runner
from rollout.scheduler.scheduler import Scheduler
from rollout.step import Limits
from rollout.text.tokenizer import Tokenizer, load_tokenizer
from rollout.update import Update
from weight_sync.sources import ModelSource

logger = logging.getLogger("rollout")

_TOKEN_TABLE_CELLS = 1 << 27  # a very long context gets fewer rows by default, not a table of gigabytes


class Parts(NamedTuple):
    spec: ModelSpec
    weights: Weights
    loop: Loop
    context: int
    tokenizer: Tokenizer | None
    eos_ids: tuple[int, ...]
    config: Mapping[str, Any]


def start(model: Any, tokenizer: Any, options: EngineOptions) -> Parts:
    began = time.monotonic()
    source = _open(model, options)
    if isinstance(source, Checkpoint):
        config, generation, origin = source.config, source.generation_config, str(source.folder)
    else:
        config, origin = source.model.config.to_dict(), source.model.name_or_path
        generation = {"eos_token_id": getattr(getattr(source.model, "generation_config", None), "eos_token_id", None)}
    if options.trust_remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        raise ValueError("the checkpoint brings its own model code, which the engine's decoder cannot run")
    spec = read_spec(config, options.json_model_override_args)

    if isinstance(source, Checkpoint):
        device = options.pick_device(None)
        # Most CPUs emulate 16-bit arithmetic, at a fraction of the speed.
        dtype = options.pick_dtype(spec.dtype if device.type == "cuda" else None)
    else:
        reading = source.read()
        device = options.pick_device(reading.device)
        if options.share_weights and options.device is None:
            device = reading.device
        dtype = options.pick_dtype(reading.dtype)
    backend = choose_backend(options.attention_backend, device)
    limits = _limits(options, spec, device)
    text = _tokenizer(tokenizer, origin, options)
    declared = {**config, **options.json_model_override_args}, generation
    eos_ids = _eos_ids(*declared, {} if text is None else {"eos_token_id": text.inner.eos_token_id})

    with torch.inference_mode():
        weights = _load(source, spec, dtype, device, options)
        cache = KVCache(
            spec, limits.page_size, dtype, device,
            max_tokens=options.max_total_tokens, fraction=options.mem_fraction_static, weight_bytes=weights.size,
        )  # fmt: skip
        room = min(cache.max_pages * limits.page_size, options.max_total_tokens or limits.context)
        limits = replace(limits, context=min(limits.context, room))
        runner = Runner(spec, weights, cache, limits, backend, use_graphs=not options.disable_cuda_graph)
    scheduler = Scheduler(
        limits, cache, window=spec.reach, prefix_cache=not options.disable_radix_cache, max_repeats=runner.max_repeats
    )
    logger.info("Starting on %s in %s, with %s attention", device, dtype, backend)
    loop = Loop(scheduler, runner, lead=0 if options.disable_overlap_schedule else 1)
    logger.info("Ready after %.1f s, with a context of %d tokens", time.monotonic() - began, limits.context)
    drawable = tuple(token for token in eos_ids if token < spec.vocab_size)
    return Parts(spec, weights, loop, limits.context, text, drawable, declared[0])


def _open(model: Any, options: EngineOptions) -> Checkpoint | ModelSource:
    if isinstance(model, str | os.PathLike):
        if options.share_weights:
            raise ValueError("share_weights needs a live model, not a folder or a hub name")
        weights = options.load_format != "dummy"
        return Checkpoint(options.hub.find_folder(model, weights=weights, revision=options.revision))
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a hub name, a folder or a transformers model, not a {type(model).__name__}")
    if options.revision is not None:
        raise ValueError("revision applies to a hub name, not to a live model")
    if options.share_weights and options.load_format == "dummy":
        raise ValueError("share_weights and load_format='dummy' cannot be combined")
    return ModelSource(model)


def _limits(options: EngineOptions, spec: ModelSpec, device: torch.device) -> Limits:
    context = options.context_length or spec.max_context
    if context > spec.max_context:
        raise ValueError(
            f"context_length={context} is more than the model's {spec.max_context}; if you mean it, "
            "raise max_position_embeddings through json_model_override_args"
        )
    rows, page_size, chunk = (1024, 64, 8192) if device.type == "cuda" else (256, 16, 2048)
    return Limits(
        rows=options.max_running_requests or max(8, min(rows, _TOKEN_TABLE_CELLS // context)),
        context=context,
        page_size=options.page_size or page_size,
        chunk=context if options.chunked_prefill_size == -1 else options.chunked_prefill_size or chunk,
    )


def _tokenizer(given: Any, origin: str, options: EngineOptions) -> Tokenizer | None:
    choices = {"tokenizer": given is not None, "tokenizer_path": options.tokenizer_path is not None}
    choices["skip_tokenizer_init"] = options.skip_tokenizer_init
    if sum(choices.values()) > 1:
        raise ValueError(f"{' and '.join(name for name, chosen in choices.items() if chosen)} cannot be combined")
    if options.skip_tokenizer_init:
        return None
    named = given if isinstance(given, str | os.PathLike) else options.tokenizer_path
    if given is not None and named is None:
        if not hasattr(given, "added_tokens_decoder"):
            raise ValueError(f"tokenizer must be a transformers tokenizer, not a {type(given).__name__}")
        return Tokenizer(given)
    folder: Path | None = None
    if named is not None or origin:
        try:
            folder = options.hub.find_folder(named or origin, weights=False)
        except ValueError:
            # A live model may have outlived its folder. It still takes token ids, and says so when it is given text.
            if named is not None:
                raise
    loaded = None if folder is None else load_tokenizer(folder, options.trust_remote_code)
    if loaded is None and named is not None:
        raise ValueError(f"{str(named)!r} holds no tokenizer")
    return None if loaded is None else Tokenizer(loaded)


def _eos_ids(*declarations: Mapping[str, Any]) -> list[int]:
    """Every id that any of them calls EOS."""
    ids = []
    for declaration in declarations:
        declared: Any = declaration.get("eos_token_id")
        for token in declared if checks.is_listing(declared) else [] if declared is None else [declared]:
            ids.append(checks.integer("the model's eos_token_id", token))
    return [token for token in dict.fromkeys(ids) if token >= 0]


def _check_sizes(spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A configuration of a far larger model would otherwise show only as a shortage of memory."""
    hidden, layer = spec.hidden_size, "model.layers.0"
    for name, shape, origin in (
        (EMBEDDING, (spec.vocab_size, hidden), "vocab_size and hidden_size"),
        (f"{layer}.mlp.down_proj.weight", (hidden, spec.intermediate_size), "hidden_size and intermediate_size"),
        (f"{layer}.self_attn.o_proj.weight", (hidden, spec.heads * spec.dim), "num_attention_heads and head_dim"),
    ):
        if shapes.get(name, shape) != shape:
            raise ValueError(f"{name} has shape {shapes[name]}, but the model's {origin} give {shape}")


def _load(
    source: Checkpoint | ModelSource, spec: ModelSpec, dtype: torch.dtype, device: torch.device, options: EngineOptions
) -> Weights:
    if options.load_format == "dummy":
        weights = Weights(spec, dtype, device, spec.tied)
        weights.randomize(derive(options.random_seed or 0))
        return weights
    if isinstance(source, Checkpoint):
        manifest, buckets = source.manifest(spec.tied), source.buckets()
    elif options.share_weights:
        return SharedWeights(spec, dtype, device, source)
    else:
        reading = source.read()
        manifest, buckets = reading.manifest(), reading.buckets()
    _check_sizes(spec, manifest.shapes)
    weights = Weights(spec, dtype, device, bool(manifest.tied))
    weights.check_manifest(manifest)
    update = Update(weights, manifest, make_way=lambda: None, advance=lambda _: 0)
    for bucket in buckets:
        update.write(bucket)
    update.commit()
    return weights
