"""From verl's configuration to engine options. What neither verl nor the engine would follow is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import AutoConfig
from verl.workers.config import HFModelConfig, RolloutConfig

# verl itself reads these, whatever the engine.
_VERLS = {
    *("_target_", "name", "mode", "n_gpus_per_node", "n", "temperature", "top_k", "top_p", "val_kwargs"),
    *("calculate_log_probs", "log_prob_micro_batch_size", "log_prob_micro_batch_size_per_gpu"),
    *("log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu", "layered_summon", "checkpoint_manager_class"),
    *("agent", "multi_turn", "trace", "custom", "router_config_path"),
}
_OURS = {
    *("prompt_length", "response_length", "ignore_eos", "logprobs_mode", "seed", "dtype", "quantization"),
    *("gpu_memory_utilization", "free_cache_engine", "enforce_eager", "tensor_model_parallel_size", "load_format"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching"),
    *("engine_kwargs", "checkpoint_engine", "skip_tokenizer_init"),
}
_SWITCHED = {"profiler", "prometheus", "mtp", "qat"}  # groups that mean nothing without their `enable`
_CHOICES = {
    "load_format": ("dummy", "auto", "safetensors"),
    "logprobs_mode": ("processed_logprobs", "raw_logprobs"),
    "quantization": (None, "fp8"),
}
_HINTS = {
    "data_parallel_size": "verl starts a replica on every tensor_model_parallel_size GPUs",
    "do_sample": "set temperature=0",
    "full_determinism": "verl gives the samples of a group no seeds of their own",
    "nnodes": "the engine runs on the trainer's GPUs",
    "repetition_penalty": "verl's agent loops always send 1.0",
}
_PLACEMENT = ("device", "devices", "tp_size", "dp_size", "nnodes", "process_group")


def check(config: RolloutConfig) -> None:
    """An option that a later verl adds is refused too, unless it has its default."""
    refused = [f"actor_rollout_ref.rollout.{each}" for each in _refused(config)]
    if refused:
        raise ValueError(f"rollout.name=rollout does not support {'; '.join(refused)}")


def _refused(config: RolloutConfig) -> Iterator[str]:
    defaults = RolloutConfig()
    for name, value in config.items():
        if name in _SWITCHED:
            if value is not None and value.get("enable"):
                yield f"{name}.enable=True"
        elif name in _CHOICES:
            if value not in _CHOICES[name]:
                yield f"{name}={value} (choose from {', '.join(map(str, _CHOICES[name]))})"
        elif name not in _VERLS | _OURS and value != defaults[name]:
            yield f"{name}={value}" + (f" ({_HINTS[name]})" if name in _HINTS else "")
    if config.checkpoint_engine.backend != "naive":
        yield f"checkpoint_engine.backend={config.checkpoint_engine.backend} ({_HINTS['nnodes']})"
    for engine, options in config.engine_kwargs.items():
        for name in options or ():
            if engine != "rollout":
                yield f"engine_kwargs.{engine}.{name} (its options go in engine_kwargs.rollout)"
            elif name in _PLACEMENT:
                yield f"engine_kwargs.rollout.{name} (verl places the engine, by tensor_model_parallel_size)"


def keeps_adapter(model: HFModelConfig) -> bool:
    """Whether verl sends the base once, and from then on only a LoRA adapter."""
    has_adapter = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path is not None
    return has_adapter and not model.lora.get("merge", False)


def engine_options(config: RolloutConfig, model: HFModelConfig) -> dict[str, Any]:
    saved = AutoConfig.from_pretrained(model.local_path, trust_remote_code=model.trust_remote_code)
    return {
        "tokenizer_path": model.local_tokenizer_path,  # always, because it may be the only one to name the EOS
        "trust_remote_code": model.trust_remote_code,
        "json_model_override_args": _changes(saved.to_dict(), model.hf_config.to_dict()),
        "enable_lora": keeps_adapter(model),
        "load_format": "dummy" if config.load_format == "dummy" else "safetensors",
        "dtype": config.dtype,
        "quantization": config.quantization,
        "random_seed": config.seed,
        "context_length": config.max_model_len,
        "mem_fraction_static": config.gpu_memory_utilization,
        "max_running_requests": config.max_num_seqs,
        "chunked_prefill_size": config.max_num_batched_tokens if config.enable_chunked_prefill else -1,
        "disable_cuda_graph": config.enforce_eager,
        "disable_radix_cache": not config.enable_prefix_caching,
        **(config.engine_kwargs.get("rollout") or {}),
    }


def _changes(saved: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    """What `override_config` and `hf_config_path` have really changed in the trainer's model.

    Their own keys would not do: a `rope_theta` there, say, means nothing to transformers 5.
    """
    changes = {}
    for name, value in saved.items():
        new = trained.get(name, value)
        if new != value and name not in ("_name_or_path", "bos_token_id", "eos_token_id", "pad_token_id"):
            nested = name.endswith("_config") and isinstance(value, dict) and isinstance(new, dict)
            changes[name] = _changes(value, new) if nested else new
    return changes
