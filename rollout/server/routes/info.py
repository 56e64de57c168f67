"""Health, descriptions and load."""

import dataclasses
from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from rollout.common.options import EngineOptions
from rollout.server.service import Served
from rollout.server.threads import in_thread
from rollout.server.transport import Route, reply
from rollout.server.vllm_config import vllm_config
from rollout.version import __version__

router = APIRouter(route_class=Route)


@router.get("/health")
async def health(service: Served) -> Response:
    return reply({"state": service.health.check()})


@router.get("/health_generate")
async def health_generate(service: Served) -> Response:
    return reply({"state": await service.health.check_by_generating()})


@router.get("/get_model_info", name="get_model_info")
@router.get("/model_info")
async def model_info(service: Served) -> Response:
    settings, stats = service.settings, service.engine.stats()
    return reply(
        {
            "model_path": service.model_path,
            "tokenizer_path": settings.engine_options.get("tokenizer_path", settings.model_path),
            "served_model_name": settings.served_model_name,
            "is_generation": stats["task"] == "generate",
            "weight_version": stats["weight_label"],
            "model_type": stats["model_type"],
            "architectures": stats["architectures"],
            "preferred_sampling_params": None,
            "has_image_understanding": stats["images"],
            "has_audio_understanding": stats["audio"],
        }
    )


@router.get("/get_server_args", name="get_server_args")
@router.get("/get_server_info", name="get_server_info")
@router.get("/server_info")
async def server_info(service: Served, config_format: Literal["json"] | None = None) -> Response:
    """SGLang's reply. vLLM's clients ask with `config_format`."""
    settings, stats = service.settings, service.engine.stats()
    # Named one by one, so that a new setting is never published by accident.
    public = (
        "served_model_name",
        "host",
        "port",
        "incremental_streaming_output",
        "enable_memory_saver",
        "enable_return_routed_experts",
        "max_loaded_loras",
        "max_lora_rank",
    )
    return reply(
        {
            **dataclasses.asdict(EngineOptions()),
            **{name: stats[name] for name in ("device", "context_length", "max_running_requests", "attention_backend")},
            "dtype": "auto",
            "allowed_local_media_path": None,
            "is_embedding": stats["task"] != "generate",
            "page_size": stats["pages"]["size"],
            "tokenizer_path": settings.model_path,
            **settings.engine_options,
            **{name: getattr(settings, name) for name in public},
            **dataclasses.asdict(settings.limits),
            "model_path": service.model_path,
            "logit_processors": list(settings.logit_processors),
            "weight_version": stats["weight_label"],
            "version": __version__,
            "max_total_num_tokens": stats["max_total_tokens"],
            "max_req_input_len": stats["context_length"] - 1,
            "num_gpus": stats["tp_size"] * stats["dp_size"],  # slime sizes its update group by it, or by tp_size
            "internal_states": [stats],
            **({"vllm_config": vllm_config(service)} if config_format else {}),
        }
    )


@router.get("/v1/loads")
async def loads(service: Served) -> Response:
    stats = service.engine.stats()
    used = stats["pages"]["held"] * stats["pages"]["size"]
    load = {
        "dp_rank": 0,
        "num_running_reqs": stats["running"],
        "num_waiting_reqs": stats["waiting"],
        "num_total_reqs": stats["running"] + stats["waiting"],
        "num_used_tokens": used,
        "max_total_num_tokens": stats["max_total_tokens"],
        "token_usage": used / stats["max_total_tokens"],
    }
    return reply({"loads": [load]})


@router.get("/get_load")
async def get_load(service: Served) -> Response:
    """The older form, by which sglang-router balances."""
    stats = service.engine.stats()
    used = stats["pages"]["held"] * stats["pages"]["size"]
    requests = {"num_reqs": stats["running"] + stats["waiting"], "num_waiting_reqs": stats["waiting"]}
    return reply([{"dp_rank": 0, **requests, "num_tokens": used}])


@router.get("/stats")
async def stats(service: Served) -> Response:
    return reply(service.engine.stats())


@router.get("/metrics")
async def metrics(service: Served) -> Response:
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/tokenizer")
async def tokenizer(service: Served) -> Response:
    """The tokenizer as data, for a client that cannot reach the server's files; null if there is none."""
    own = service.engine.tokenizer
    if own is None:
        return reply(None)
    if not hasattr(own, "backend_tokenizer"):
        raise ValueError(f"a {type(own).__name__} is code, which the server does not send; load it from its folder")
    settings = ("chat_template", "model_max_length", "padding_side", "clean_up_tokenization_spaces")
    options = {**own.special_tokens_map, **{name: getattr(own, name) for name in settings}}
    return reply({"tokenizer": await in_thread(own.backend_tokenizer.to_str), "options": options})
