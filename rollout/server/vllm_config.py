"""The parts of vLLM's configuration by which its clients learn what a server can do."""

from typing import Any

from rollout.server.service import Service

_NO_LIMIT = 2**31 - 1  # clients compare these with numbers


def vllm_config(service: Service) -> dict[str, Any]:
    settings, stats = service.settings, service.engine.stats()
    return {
        "model_config": {
            "model": service.model_path,
            "served_model_name": settings.served_model_name,
            "dtype": f"torch.{stats['dtype']}",
            "quantization": stats["quantization"],
            "max_model_len": stats["context_length"],
            "max_logprobs": settings.limits.max_logprobs,
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": True,
        },
        "parallel_config": {
            "tensor_parallel_size": stats["tp_size"],
            "data_parallel_size": stats["dp_size"],
            "pipeline_parallel_size": 1,
        },
        "lora_config": {
            "max_lora_rank": settings.max_lora_rank or _NO_LIMIT,
            "max_loras": settings.max_loaded_loras or _NO_LIMIT,
        },
        "weight_transfer_config": None,  # vLLM's own NCCL protocol
    }
