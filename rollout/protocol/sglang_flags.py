"""SGLang's flags that have no counterpart here, so that its launch commands can be kept as they are."""

from __future__ import annotations

import argparse
import logging
from typing import Any

from rollout.common import checks
from rollout.protocol.flags import UNSET, flag

logger = logging.getLogger("rollout")


def _names(text: str) -> list[str]:
    return text.split()


# SGLang's further values of --quantization, each with its checkpoints' quant_method. The checkpoint says how it is
# read, so the server only checks that they agree.
QUANT_METHODS = {
    "awq": "awq",
    "awq_marlin": "awq",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "gptq": "gptq",
    "gptq_marlin": "gptq",
    "mxfp4": "mxfp4",
}

# These ask for what is always there, if the model has it.
_GRANTED = _names("enable_memory_saver enable_metrics enable_return_routed_experts enable_weights_cpu_backup")

# These tune SGLang's speed, memory or logs and leave its results alone, or only qualify a flag that is refused below.
_TUNING_SWITCHES = _names("""
    collect_tokens_histogram disable_chunked_prefix_cache disable_cuda_graph_padding disable_custom_all_reduce
    disable_fast_image_processor disable_flashinfer_autotune disable_hybrid_swa_memory disable_log_stats
    disable_outlines_disk_cache disable_shared_experts_fusion disable_tokenizer_batch_decode enable_cache_report
    enable_cudagraph_gc enable_draft_weights_cpu_backup enable_dynamic_batch_tokenizer enable_dynamic_chunking
    enable_flashinfer_allreduce_fusion enable_fused_qk_norm_rope enable_hierarchical_cache enable_lmcache
    enable_metrics_for_all_schedulers enable_mixed_chunk enable_mscclpp enable_multimodal enable_nan_detection
    enable_nccl_nvls enable_p2p_check enable_piecewise_cuda_graph enable_prefill_delayer enable_priority_scheduling
    enable_profile_cuda_graph enable_request_time_stats_logging enable_single_batch_overlap enable_symm_mem
    enable_tf32_matmul enable_tokenizer_batch_encode enable_torch_compile enable_torch_symm_mem enable_trace
    enable_two_batch_overlap flashinfer_mla_disable_ragged log_requests schedule_low_priority_values_first
    show_time_cost skip_server_warmup sleep_on_idle triton_attention_reduce_in_fp32
""")
_TUNING_VALUES = _names("""
    cpu_offload_gb crash_dump_folder cuda_graph_max_bs decode_attention_backend decode_log_interval deepep_mode
    detokenizer_worker_num gc_warning_threshold_secs grammar_backend
    hicache_io_backend hicache_mem_layout hicache_ratio hicache_size hicache_write_policy load_balance_method
    log_level_http log_requests_format log_requests_level log_stats_interval lora_backend lora_eviction_policy
    max_lora_chunk_size max_loras_per_batch max_prefill_num_token max_prefill_tokens
    mm_attention_backend model_loader_extra_config moe_a2a_backend moe_runner_backend nccl_port
    num_continuous_decode_steps otlp_traces_endpoint piecewise_cuda_graph_max_tokens prefill_attention_backend
    prefill_decode_interval prefill_max_requests radix_eviction_policy retraction_policy sampling_backend
    schedule_conservativeness schedule_heuristic schedule_policy scheduler_recv_interval soft_watchdog_timeout
    speculative_algorithm speculative_draft_model_path speculative_eagle_topk speculative_num_draft_tokens
    speculative_num_steps stream_interval swa_full_tokens_ratio tokenizer_backend tokenizer_worker_num
    torch_compile_max_bs triton_attention_num_kv_splits triton_attention_split_tile_size warmups
""")
_TUNING_LISTS = _names("""
    bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token cuda_graph_bs log_requests_target
    lora_target_modules numa_node piecewise_cuda_graph_tokens uvicorn_access_log_exclude_prefixes
""")

# These would change the results, the layout or who is let in.
_REFUSED_SWITCHES = _names("""
    checkpoint_engine_wait_weights_before_ready delete_ckpt_after_loading enable_custom_logit_processor
    enable_double_sparsity enable_dp_attention enable_dp_lm_head enable_ep_moe
    enable_return_hidden_states encoder_only grpc_mode language_only quantize_and_serve
""")
_REFUSED_VALUES = _names("""
    admin_api_key completion_template constrained_json_whitespace_pattern dllm_algorithm fastapi_root_path
    hf_chat_template_name kv_events_config model_checksum modelopt_quant multi_item_scoring_delimiter
    quantization_param_path rl_on_policy_target tool_server torchao_config
""")
# So would these, but for the values that ask for what happens anyway.
_NEUTRAL_VALUES = {
    "disaggregation_mode": ["null"],
    "ep_size": ["1"],
    "pp_size": ["1"],
    "preferred_sampling_params": ["{}"],
    "sampling_defaults": ["openai"],
    "speculative_accept_threshold_acc": ["1", "1.0"],
    "speculative_accept_threshold_single": ["1", "1.0"],
    "tokenizer_mode": ["auto"],
}
_ALIASES = {"ep_size": ["--ep", "--expert-parallel-size"], "pp_size": ["--pp", "--pipeline-parallel-size"]}

# Back ends of SGLang's that compute the same attention as ours.
_ATTENTION_BACKENDS = _names("aiter fa3 fa4 flex_attention intel_amx torch_native trtllm_mha")


def add_flags(parser: argparse.ArgumentParser) -> None:
    kinds: list[tuple[list[str], dict[str, Any]]] = [
        ([*_GRANTED, *_TUNING_SWITCHES, *_REFUSED_SWITCHES, "stream_output"], {"action": "store_true"}),
        ([*_TUNING_VALUES, *_REFUSED_VALUES, *_NEUTRAL_VALUES], {}),
        (_TUNING_LISTS, {"nargs": "*"}),
        (["base_gpu_id", "gpu_id_step"], {"type": int}),
    ]
    for names, kind in kinds:
        for name in names:
            parser.add_argument(flag(name), *_ALIASES.get(name, ()), default=None, help=argparse.SUPPRESS, **kind)


def translate(args: argparse.Namespace) -> None:
    """Translate, warn of or refuse each of them that was given."""
    given = {name: value for name, value in vars(args).items() if value not in (*UNSET, "")}
    # Not their values: one is a key.
    refused = [flag(name) for name in (*_REFUSED_SWITCHES, *_REFUSED_VALUES) if name in given]
    for name, values in _NEUTRAL_VALUES.items():
        if name in given and given[name] not in values:
            refused.append(f"{flag(name)} {given[name]} (only {' or '.join(values)} is)")
    if refused:
        raise ValueError(f"not supported: {', '.join(refused)}")

    ignored = [flag(name) for name in (*_TUNING_SWITCHES, *_TUNING_VALUES, *_TUNING_LISTS) if name in given]
    if args.attention_backend in _ATTENTION_BACKENDS:
        ignored.append(f"--attention-backend {args.attention_backend}")
        args.attention_backend = None
    if ignored:
        logger.warning("These tuning flags of SGLang's have no effect here: %s", ", ".join(ignored))

    args.quant_method = QUANT_METHODS.get(args.quantization)
    if args.quant_method or args.quantization in ("unquant", ""):
        args.quantization = None
    if args.model_impl == "sglang":  # its own implementation, as opposed to transformers'
        args.model_impl = "auto"
    if args.stream_output:  # its older name
        args.incremental_streaming_output = True
    # AReaL always names the model as the tokenizer, even beside --skip-tokenizer-init, which the engine would refuse.
    if args.tokenizer_path in (args.model, args.model_path):
        args.tokenizer_path = None
    _translate_gpus(args)


def _translate_gpus(args: argparse.Namespace) -> None:
    first = checks.integer("--base-gpu-id", args.base_gpu_id or 0, 0)
    step = checks.integer("--gpu-id-step", 1 if args.gpu_id_step is None else args.gpu_id_step, 1)
    listed, named = args.devices not in UNSET, args.device not in (*UNSET, "auto", "cuda")
    if listed:  # also as in CUDA_VISIBLE_DEVICES
        args.devices = [device for word in args.devices for device in word.split(",")]
    count = (args.tp_size or 1) * (args.dp_size or 1)
    if step > 1 and count > 1:
        if listed or named:
            raise ValueError("--gpu-id-step counts from --base-gpu-id, and cannot be combined with --device(s)")
        ranks = range(count // max(args.nnodes or 1, 1))
        args.device, args.devices = None, [first + rank * step for rank in ranks]
    elif first or (args.base_gpu_id == 0 and args.device == "cuda"):
        if listed or named:
            other = "--devices" if listed else f"--device {args.device}"
            raise ValueError(f"--base-gpu-id and {other} cannot be combined")
        args.device = f"cuda:{first}"
