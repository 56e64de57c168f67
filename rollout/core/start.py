"""Builds an engine's parts from a model and options. Whatever can be refused is refused before memory is taken."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rollout.attention import choose_backend
from rollout.common.options import EngineOptions
from rollout.common.step import BatchLimits, default_page_size
from rollout.core import determinism
from rollout.core.loop import Loop
from rollout.core.placement import pick_dtype, place
from rollout.core.quantization import choose_quantization, wants_fp8_cache
from rollout.core.replica import Replica
from rollout.core.seeds import derive
from rollout.core.verify import verify
from rollout.distributed.launch import launch_workers
from rollout.distributed.tp_driver import TPDriver
from rollout.distributed.tp_worker import TPWorker
from rollout.layers.cache_spec import max_window, scale_specs
from rollout.layers.ranks import Ranks
from rollout.models.config import declared_eos_ids
from rollout.models.decoder_spec import DecoderSpec
from rollout.models.layout import VALUE_NAMES
from rollout.models.mixers import AttentionSpec
from rollout.models.parameters import Weights
from rollout.models.probe import probe
from rollout.models.sharding import shard_model_spec
from rollout.models.spec import ModelSpec, read_spec, why_text_alone
from rollout.runner.cache import Caches
from rollout.runner.runner import Runner, cache_specs
from rollout.scheduler.scheduler import Scheduler
from rollout.text.opening import TokenizerGuard, open_text
from rollout.text.tokenizer import Tokenizer
from rollout.text.vision import Vision
from rollout.weights.adapters import read_adapter_folder, read_live_adapter
from rollout.weights.checkpoint import Checkpoint, open_checkpoint
from rollout.weights.hub import Hub
from rollout.weights.live import check_rope, read_live_config
from rollout.weights.loader import Load, packed_formats, random_weights, read_checkpoint
from rollout.weights.origin import Origin, Provenance
from rollout.weights.shared import SharedWeights
from rollout.weights.update import Update
from weight_sync.manifest import OWN_ADAPTER
from weight_sync.sources.model import ModelSource

logger = logging.getLogger("rollout")

_TOKEN_TABLE_ELEMENTS = 1 << 27  # a very long context gets fewer rows by default, not a table of gigabytes


class Parts(NamedTuple):
    spec: ModelSpec
    copies: list[Weights]  # one for each replica
    drivers: list[TPDriver]  # likewise, or none
    loop: Loop
    context: int
    tokenizer: Tokenizer | None
    vision: Vision | None
    eos_ids: tuple[int, ...]
    normalizes: bool  # embeddings have length one
    origin: Origin
    tokenizer_guard: TokenizerGuard


def start(model: Any, tokenizer: Any, options: EngineOptions, joined: TPDriver | None = None) -> Parts:
    """`joined` are the other ranks, if they are there already."""
    if options.node_rank:
        raise ValueError("only node 0 has an engine to call. On the others, run `rollout serve` with their --node-rank")
    began = time.monotonic()
    own = options if joined is None else replace(options, tp_size=1)
    source, normalizes = _open(model, options), None
    if isinstance(source, Checkpoint):
        config, generation = source.config, source.generation_config
        stored = options.load_format != "dummy" or source.has_weights
        names: Collection[str] = source.shapes if stored else ()
        normalizes = source.normalizes
    else:
        reading = source.read()
        config, generation = read_live_config(source.model)
        names = reading.tensors
    spec = read_spec(
        config,
        options.json_model_override_args,
        generic=options.model_impl == "transformers",
        pooling=options.is_embedding or normalizes is not None,
        value_head=VALUE_NAMES[0] in names,
    )

    if isinstance(source, Checkpoint):
        devices = place(own, None)
        # Most CPUs emulate 16-bit arithmetic, at a fraction of the speed.
        dtype = pick_dtype(options, spec.dtype if devices[0].type == "cuda" else None, devices)
        formats: Mapping[str, str] = packed_formats(source, spec) if stored else {}
    else:
        check_rope(source.model, config)
        devices = place(own, reading.device)
        if options.share_weights and options.device is None and options.devices is None:
            devices = [reading.device]
        dtype = pick_dtype(options, reading.dtype, devices)
        formats = reading.manifest().formats
        del reading, names
    shard_model_spec(spec, options.tp_size)  # for its checks
    backend = choose_backend(options.attention_backend, devices[0])
    spec = replace(spec, text_alone=why_text_alone(spec, backend))
    if spec.text_alone is not None:
        logger.warning("%s is served for text alone, because %s", spec.class_name, spec.text_alone)
    if options.fp32_head and (spec.decoder is None or spec.task != "generate"):
        raise ValueError("fp32_head needs a model that generates, on our own decoder")
    if options.speculation == "on" and backend == "flashinfer":
        raise ValueError("speculation='on' does not work with FlashInfer, whose steps are planned on the host")
    if options.speculation == "on" and spec.decoder is not None and spec.decoder.states:
        raise ValueError("speculation='on' does not work with recurrent layers, which cannot take back a wrong draft")
    spec = replace(spec, fp32_head=options.fp32_head, quantization=choose_quantization(spec, formats, options))
    spec = replace(spec, fp8_cache=wants_fp8_cache(spec, backend, options))
    limits = _limits(options, spec, devices[0])
    if options.deterministic:
        determinism.check_options(spec, options, backend, limits)
    text, vision, guard = open_text(tokenizer, source, spec, options)
    adapters = [
        read_adapter_folder(name, Hub.of(options).find_folder(path, weights=True))
        for name, path in options.lora_paths.items()
    ]
    tokenizers_eos = {} if text is None else {"eos_token_id": text.inner.eos_token_id}
    eos_ids = declared_eos_ids({**config, **options.json_model_override_args}, generation, tokenizers_eos)

    size = len(devices) // options.dp_size
    layout = [devices[first : first + size] for first in range(0, len(devices), size)]
    alone = options.tp_size == 1 or joined is not None

    with nullcontext([joined] if joined else []) if alone else launch_workers(layout, options) as drivers:
        with torch.inference_mode():
            for index, driver in enumerate(drivers):
                driver.init_group(layout[index][0])
                driver.call(TPWorker.create_update_groups, options.dist_timeout, index * options.tp_size)
            ranks: Sequence[Ranks] = drivers or [Ranks() for _ in layout]
            places = [(own[0], each) for own, each in zip(layout, ranks, strict=True)]
            copies = _load(source, spec, dtype, places, options)
            replicas = [_replica(weights, limits, backend, options) for weights in copies]
        context = min(replica.scheduler.context for replica in replicas)
        routes = replicas[0].runner.network.routes
        spec = replace(spec, routes=None if routes is None else (len(routes), routes.shape[2]))
        path = "transformers' modules" if spec.decoder is None else "our decoder"
        where = ", ".join(map(str, devices))
        logger.info("Starting %s on %s in %s, with %s attention", path, where, dtype, backend)
        loop = Loop(replicas, frugal=spec.task != "generate")
        try:
            loop.start()
            for driver in drivers:
                with loop.exclusive():
                    driver.started()
            if spec.decoder is None:
                verify(spec, copies[0], loop, context)
            if options.deterministic and devices[0].type == "cuda" and spec.task == "generate":
                determinism.check_device(loop, spec.vocab_size, context)
            origin = Origin(spec, copies[0], Hub.of(options), options.json_model_override_args)
            origin.note_load(_provenance(source, options), dummies=options.load_format == "dummy")
            for load in adapters:
                origin.check_base(origin.find_base(load.manifest), readable=True)
                _write(copies, load)
            if isinstance(source, ModelSource) and copies[0].keeps_adapter_apart and source.read(OWN_ADAPTER).adapter:
                _write(copies, read_live_adapter(OWN_ADAPTER, source))
        except BaseException as error:
            for driver in drivers:
                driver.end(error)
            loop.close()
            raise
    logger.info("Ready after %.1f s, with a context of %d tokens", time.monotonic() - began, context)
    drawable = tuple(token for token in eos_ids if token < spec.vocab_size)
    return Parts(spec, copies, drivers, loop, context, text, vision, drawable, normalizes is not False, origin, guard)


def _replica(weights: Weights, limits: BatchLimits, backend: str, options: EngineOptions) -> Replica:
    spec, ranks = weights.spec, weights.ranks
    probed = probe(spec, weights, limits.context) if spec.decoder is None else None
    specs = cache_specs(weights, probed)
    recurrent = () if weights.decoder is None else weights.decoder.spec.states
    budget: dict[str, Any] = {"max_tokens": options.max_total_tokens, "fraction": options.mem_fraction_static}
    paged = specs + scale_specs(specs)
    caches = Caches.create(paged, recurrent, limits.page_size, weights, **budget)
    on_workers = ranks.call(TPWorker.create_caches, paged, recurrent, limits.page_size, **budget)
    for index, each in enumerate(caches.present):
        each.max_pages = min([each.max_pages, *(pages[index] for pages in on_workers)])
        if spec.task != "generate":
            each.spare_pages = 0
    cache = caches.kv
    pages = min(each.max_pages for each in (cache, caches.windows) if each is not None)
    context = min(limits.context, pages * limits.page_size, options.max_total_tokens or limits.context)
    limits = replace(limits, context=context, window_table=caches.windows is not None)
    speculation = _speculation(spec, weights.device, backend, options)
    settings = {
        "use_graphs": not options.disable_cuda_graph,
        "expect_drafts": speculation != "off",
        "batch_invariant": options.deterministic,
        "expect_adapters": options.enable_lora or bool(options.lora_paths) or weights.keeps_adapter_apart,
    }
    runner = Runner(weights, probed, caches, limits, backend, **settings)
    ranks.call(TPWorker.create_runner, limits, backend, **settings)
    scheduler = Scheduler(
        limits,
        cache,
        window=max_window(each for each in specs if caches.windows is None or each.window),
        prefix_cache=not options.disable_radix_cache,
        max_decode_steps=runner.max_decode_steps,
        speculation=speculation,
        state_store=caches.states,
        window_store=caches.windows,
        bidirectional_images=spec.decoder is not None and spec.decoder.bidirectional_images,
    )
    return Replica(scheduler, runner, lead=0 if options.disable_overlap_schedule else 1)


def _speculation(spec: ModelSpec, device: torch.device, backend: str, options: EngineOptions) -> str:
    """The mode "auto" knows what drafts cost only where a step is one graph that reads the weights once, on one GPU."""
    dense = spec.decoder is not None and spec.decoder.moe is None and not spec.decoder.states
    known = dense and device.type == "cuda" and backend == "triton" and not options.disable_cuda_graph
    return "off" if options.speculation == "auto" and not (known and options.tp_size == 1) else options.speculation


def _open(model: Any, options: EngineOptions) -> Checkpoint | ModelSource:
    if isinstance(model, str | os.PathLike):
        if options.share_weights:
            raise ValueError("share_weights needs a live model, not a folder or a hub name")
        return open_checkpoint(
            Hub.of(options), model, weights=options.load_format != "dummy", revision=options.revision
        )
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a hub name, a folder or a transformers model, not a {type(model).__name__}")
    if options.revision is not None:
        raise ValueError("revision applies to a hub name, not to a live model")
    if options.share_weights and options.load_format == "dummy":
        raise ValueError("share_weights and load_format='dummy' cannot be combined")
    return ModelSource(model)


def _provenance(source: Checkpoint | ModelSource, options: EngineOptions) -> Provenance:
    if isinstance(source, Checkpoint):
        return Provenance.of_checkpoint(source)
    return Provenance(source.model.name_or_path, merged=not options.share_weights and source.differs_from_base())


def _limits(options: EngineOptions, spec: ModelSpec, device: torch.device) -> BatchLimits:
    context = options.context_length or spec.max_context
    if context > spec.max_context:
        raise ValueError(
            f"context_length={context} is more than the model's {spec.max_context}; if you mean it, "
            "raise max_position_embeddings through json_model_override_args"
        )
    rows, chunk = (1024, 8192) if device.type == "cuda" else (256, 2048)
    if spec.decoder is None:  # its temporaries come from torch, beside a cache that may have taken the rest
        chunk = 2048
    return BatchLimits(
        rows=options.max_running_requests or max(8, min(rows, _TOKEN_TABLE_ELEMENTS // context)),
        context=context,
        page_size=options.page_size or default_page_size(device.type),
        chunk=context if options.chunked_prefill_size == -1 else options.chunked_prefill_size or chunk,
    )


def _check_sizes(spec: DecoderSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A configuration of a far larger model would otherwise show only as a shortage of memory."""
    hidden, index = spec.hidden_size, spec.cached_layers[0]
    expected = [
        (f"{spec.prefix}.embed_tokens.weight", (spec.vocab_size, hidden), "vocab_size and hidden_size"),
        (
            f"{spec.prefix}.layers.0.mlp.down_proj.weight",
            (hidden, spec.intermediate_size[0]),
            "hidden_size and intermediate_size",
        ),
    ]
    if isinstance(spec.attention[index], AttentionSpec):
        output = hidden, spec.paged[0].heads * spec.paged[0].dim
        expected.append(
            (f"{spec.prefix}.layers.{index}.self_attn.o_proj.weight", output, "num_attention_heads and head_dim")
        )
    for name, shape, origin in expected:
        if shapes.get(name, shape) != shape:
            raise ValueError(f"{name} has shape {shapes[name]}, but the model's {origin} give {shape}")


def _load(
    source: Checkpoint | ModelSource,
    spec: ModelSpec,
    dtype: torch.dtype,
    places: Sequence[tuple[torch.device, Ranks]],
    options: EngineOptions,
) -> list[Weights]:
    def lay_out(tied: bool) -> list[Weights]:
        for _, ranks in places:
            ranks.call(TPWorker.create_weights, replace(spec, tower=False), dtype, tied)
        return [Weights(spec, dtype, tied, device, ranks) for device, ranks in places]

    if options.load_format == "dummy":
        copies = lay_out(spec.tied)
        _write(copies, random_weights(copies[0], derive(options.random_seed or 0)))
        if copies[0].device.type == "cuda":
            torch.cuda.empty_cache()
        return copies
    if isinstance(source, Checkpoint):
        shapes, tied = source.shapes, spec.tied
    elif options.share_weights:
        return [SharedWeights(spec, dtype, places[0][0], source)]
    else:
        reading = source.read()
        manifest = reading.manifest()
        shapes, tied = dict(manifest.shapes), bool(reading.tied)
    if spec.decoder is not None:
        _check_sizes(spec.decoder, shapes)
    copies = lay_out(tied)
    if isinstance(source, Checkpoint):
        _write(copies, read_checkpoint(source, spec, copies[0]))
    else:
        # The adapter of a quantised base comes later, so that the weights are verified without it.
        later = manifest.adapter_names
        base = {name: shape for name, shape in shapes.items() if name not in later}
        _write(copies, Load(replace(manifest, shapes=base, adapter=None), lambda: reading.buckets(base)))
        for copy in copies:
            copy.keeps_adapter_apart = reading.adapter is not None
    return copies


def _write(copies: Sequence[Weights], load: Load) -> None:
    with closing(Update(copies, load.manifest, make_way=lambda: None, advance=lambda _: 0)) as update:
        for bucket in load.buckets():
            update.write(bucket)
        update.commit()
