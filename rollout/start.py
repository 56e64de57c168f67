"""Builds an engine's parts from a model and options. Whatever can be refused is refused before memory is taken."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rollout import checks
from rollout.attention import choose_backend
from rollout.calls.seeds import derive
from rollout.config import EngineOptions
from rollout.loop import Loop
from rollout.models.checkpoint import Checkpoint
from rollout.models.families import DecoderSpec
from rollout.models.loading import Load, read_adapter_folder, read_checkpoint, read_live_adapter
from rollout.models.probe import probe
from rollout.models.shared import SharedWeights
from rollout.models.spec import ModelSpec, read_spec
from rollout.models.weights import VALUE_NAMES, Weights
from rollout.runner.cache import KVCache
from rollout.runner.runner import Runner, attention_shape
from rollout.scheduler.scheduler import Scheduler
from rollout.step import Limits
from rollout.text.opening import open_text
from rollout.text.tokenizer import Tokenizer
from rollout.text.vision import Vision
from rollout.update import Update
from rollout.verify import verify
from weight_sync.manifest import OWN_ADAPTER
from weight_sync.sources import ModelSource

logger = logging.getLogger("rollout")

_OWN_CODE = "the checkpoint brings its own model code, which the engine cannot run"
_TOKEN_TABLE_CELLS = 1 << 27  # a very long context gets fewer rows by default, not a table of gigabytes


class Parts(NamedTuple):
    spec: ModelSpec
    weights: Weights
    loop: Loop
    context: int
    tokenizer: Tokenizer | None
    vision: Vision | None
    eos_ids: tuple[int, ...]
    normalizes: bool  # embeddings have length one


def start(model: Any, tokenizer: Any, options: EngineOptions) -> Parts:
    began = time.monotonic()
    source, normalizes = _open(model, options), None
    if isinstance(source, Checkpoint):
        config, generation, origin = source.config, source.generation_config, str(source.folder)
        stored = options.load_format != "dummy" or any(source.folder.glob("model*.safetensors"))
        names: Collection[str] = source.shapes if stored else ()
        normalizes = source.normalizes
    else:
        reading, origin = source.read(), source.model.name_or_path
        config = {**source.model.config.to_dict(), "architectures": _architectures(source.model)}
        names = reading.tensors
        generation = {"eos_token_id": getattr(getattr(source.model, "generation_config", None), "eos_token_id", None)}
    if options.trust_remote_code and any(key.startswith("AutoModel") for key in config.get("auto_map") or ()):
        raise ValueError(_OWN_CODE)
    spec = read_spec(
        config, options.json_model_override_args, generic=options.model_impl == "transformers",
        pooling=options.is_embedding or normalizes is not None, value_head=VALUE_NAMES[0] in names,
    )  # fmt: skip

    if isinstance(source, Checkpoint):
        device = options.pick_device(None)
        # Most CPUs emulate 16-bit arithmetic, at a fraction of the speed.
        dtype = options.pick_dtype(spec.dtype if device.type == "cuda" else None)
    else:
        device = options.pick_device(reading.device)
        if options.share_weights and options.device is None:
            device = reading.device
        dtype = options.pick_dtype(reading.dtype)
        del reading, names
    backend = choose_backend(options.attention_backend, device)
    limits = _limits(options, spec, device)
    text, vision = open_text(tokenizer, origin, spec, options)
    adapters = [
        read_adapter_folder(name, options.hub.find_folder(path, weights=True))
        for name, path in options.lora_paths.items()
    ]
    declared = {**config, **options.json_model_override_args}
    declarations = declared, declared.get("text_config") or {}, generation
    eos_ids = _eos_ids(*declarations, {} if text is None else {"eos_token_id": text.inner.eos_token_id})

    with torch.inference_mode():
        weights = _load(source, spec, dtype, device, options)
        probed = probe(spec, weights, limits.context) if spec.decoder is None else None
        shape = attention_shape(weights, probed)
        cache = KVCache(
            shape, limits.page_size, dtype, device, max_tokens=options.max_total_tokens,
            fraction=options.mem_fraction_static, weight_bytes=weights.size, hosted=weights.hosted is not None,
        )  # fmt: skip
        if spec.task != "generate":
            cache.spare_pages = 0
        room = min(cache.max_pages * limits.page_size, options.max_total_tokens or limits.context)
        limits = replace(limits, context=min(limits.context, room))
        runner = Runner(
            weights, probed, cache, limits, backend, vocab_size=spec.vocab_size,
            use_graphs=not options.disable_cuda_graph,
            expect_adapters=options.enable_lora or bool(options.lora_paths) or weights.keeps_adapter_apart,
        )  # fmt: skip
    scheduler = Scheduler(
        limits, cache, window=shape.reach, prefix_cache=not options.disable_radix_cache, max_repeats=runner.max_repeats
    )
    path = "transformers' modules" if spec.decoder is None else "our decoder"
    logger.info("Starting %s on %s in %s, with %s attention", path, device, dtype, backend)
    loop = Loop(scheduler, runner, lead=0 if options.disable_overlap_schedule else 1, frugal=spec.task != "generate")
    try:
        if probed is not None:
            verify(spec, weights, loop, limits.context)
        if isinstance(source, ModelSource) and weights.keeps_adapter_apart and source.read(OWN_ADAPTER).adapter:
            adapters.append(read_live_adapter(OWN_ADAPTER, source))
        for load in adapters:
            _write(weights, load)
    except BaseException:
        loop.close()
        raise
    logger.info("Ready after %.1f s, with a context of %d tokens", time.monotonic() - began, limits.context)
    drawable = tuple(token for token in eos_ids if token < spec.vocab_size)
    return Parts(spec, weights, loop, limits.context, text, vision, drawable, normalizes is not False)


def _architectures(model: torch.nn.Module) -> list[str]:
    """Its configuration may be that of a checkpoint with another head, and trainers put classes of theirs in front."""
    packages = {kind.__name__: kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "transformers_modules" in packages.values():  # where trust_remote_code puts a checkpoint's classes
        raise ValueError(_OWN_CODE)
    return [next(name for name, package in packages.items() if package == "transformers")]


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
    if spec.decoder is None:  # its temporaries come from torch, beside a cache that may have taken the rest
        chunk = 2048
    return Limits(
        rows=options.max_running_requests or max(8, min(rows, _TOKEN_TABLE_CELLS // context)),
        context=context,
        page_size=options.page_size or page_size,
        chunk=context if options.chunked_prefill_size == -1 else options.chunked_prefill_size or chunk,
    )


def _eos_ids(*declarations: Mapping[str, Any]) -> list[int]:
    """Every id that any of them calls EOS."""
    ids = []
    for declaration in declarations:
        declared: Any = declaration.get("eos_token_id")
        for token in declared if checks.is_listing(declared) else [] if declared is None else [declared]:
            ids.append(checks.integer("the model's eos_token_id", token))
    return [token for token in dict.fromkeys(ids) if token >= 0]


def _check_sizes(spec: DecoderSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A configuration of a far larger model would otherwise show only as a shortage of memory."""
    hidden, layer, queries = spec.hidden_size, f"{spec.prefix}.layers.0", spec.attention.heads * spec.attention.dim
    for name, shape, origin in (
        (f"{spec.prefix}.embed_tokens.weight", (spec.vocab_size, hidden), "vocab_size and hidden_size"),
        (f"{layer}.mlp.down_proj.weight", (hidden, spec.intermediate_size), "hidden_size and intermediate_size"),
        (f"{layer}.self_attn.o_proj.weight", (hidden, queries), "num_attention_heads and head_dim"),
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
        shapes, tied = source.shapes, spec.tied
    elif options.share_weights:
        return SharedWeights(spec, dtype, device, source)
    else:
        reading = source.read()
        shapes, tied = dict(reading.manifest().shapes), bool(reading.tied)
    if spec.decoder is not None:
        _check_sizes(spec.decoder, shapes)
    weights = Weights(spec, dtype, device, tied)
    if isinstance(source, Checkpoint):
        _write(weights, read_checkpoint(source, spec, weights))
    else:
        _write(weights, Load(reading.manifest(), reading.buckets))
    return weights


def _write(weights: Weights, load: Load) -> None:
    update = Update(weights, load.manifest, make_way=lambda: None, advance=lambda _: 0)
    for bucket in load.buckets():
        update.write(bucket)
    update.commit()
