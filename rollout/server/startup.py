"""From a server's settings to an engine that has warmed up."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.api.engine import RolloutEngine
from rollout.common.options import EngineOptions
from rollout.common.secret import find_secret
from rollout.server.probes import probe
from rollout.server.settings import Settings
from rollout.weights.checkpoint import Checkpoint, open_checkpoint
from rollout.weights.hub import Hub


@contextmanager
def warm_engine(settings: Settings, template: str | None) -> Iterator[RolloutEngine]:
    if settings.quant_method is not None:
        _check_quant_method(settings)
    options = {"allowed_local_media_path": False, **settings.engine_options}  # its callers are not its owner
    if options.get("nnodes", 1) > 1:
        options["dist_secret"] = find_secret(api_key=settings.api_key)
    with RolloutEngine(settings.model_path, **options) as engine:
        if template is not None:
            if engine.tokenizer is None:
                raise ValueError("--chat-template needs a tokenizer, and the engine has none")
            engine.tokenizer.chat_template = template
        if settings.weight_version is not None:
            engine.update_weight_version(settings.weight_version)
        with engine.awake():
            asyncio.run(probe(engine))
            if settings.enable_return_routed_experts:
                _check_routed_experts(engine)
        engine.resume_memory_occupation()
        yield engine


def open_first_checkpoint(settings: Settings) -> Checkpoint:
    """The one that the server was launched with, for its configuration."""
    options = EngineOptions.parse(settings.engine_options)
    return open_checkpoint(Hub.of(options), settings.model_path, weights=False, revision=options.revision)


def _check_quant_method(settings: Settings) -> None:
    checkpoint = open_first_checkpoint(settings)
    if checkpoint.quant_method != settings.quant_method:
        found = "not quantised" if checkpoint.quant_method is None else f"quantised with {checkpoint.quant_method}"
        raise ValueError(f"--quantization asks for {settings.quant_method}, but {settings.model_path} is {found}")


def _check_routed_experts(engine: RolloutEngine) -> None:
    try:
        if engine.stats()["task"] != "generate":
            raise ValueError("the model does not generate")
        asyncio.run(probe(engine, return_routed_experts=True))
    except ValueError as error:
        raise ValueError(f"--enable-return-routed-experts: {str(error).removeprefix('prompt 0: ')}") from None
