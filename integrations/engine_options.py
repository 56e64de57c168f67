"""What a trainer's arguments ask of its engine: options for a new one, and checks for one that is handed in."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import mode
from typing import Any

import torch

_MIXED_PRECISION = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_dtype(trainer: Any) -> torch.dtype | None:
    """`accelerate launch` and DeepSpeed's configuration can ask for it without `bf16` or `fp16` being set."""
    args = trainer.args
    return _MIXED_PRECISION.get("bf16" if args.bf16 else "fp16" if args.fp16 else trainer.accelerator.mixed_precision)


def compute_dtype(trainer: Any) -> torch.dtype:
    """Without autocast, that of most base matrices: heads and adapters are often kept in a wider one."""
    matrices = (
        parameter.dtype
        for name, parameter in trainer.model.named_parameters()
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 and "lora_" not in name
    )
    floating = [dtype for dtype in matrices if dtype.is_floating_point]
    return autocast_dtype(trainer) or mode(floating or [torch.float32])


def own_options(trainer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the user's. A None among them leaves the choice to the trainer's arguments."""
    options = {name: value for name, value in given.items() if value is not None}
    for field, (name, value) in _asked(trainer, options.get("dtype", compute_dtype(trainer))).items():
        if options.setdefault(name, value) != value:
            raise ValueError(f"the trainer's {field} asks for {name}={value!r}, but {options[name]!r} was given")
    device = {} if "devices" in options else {"device": trainer.args.device}
    return {**device, "dtype": _engine_dtype(trainer), **options}


def _engine_dtype(trainer: Any) -> torch.dtype | None:
    """TRL's default is bf16 even on a T4, where torch emulates it and the engine's kernels cannot."""
    dtype, device = autocast_dtype(trainer), trainer.args.device
    emulated = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if dtype == torch.bfloat16 and emulated else dtype


def check_engine(trainer: Any, stats: Mapping[str, Any]) -> None:
    asked = dict(_asked(trainer, stats["dtype"]).values())
    if "fp32_head" in asked and not any(name.endswith("lm_head.weight") for name in stats["fp32_weights"]):
        raise ValueError(
            f"the trainer has cast_lm_head_to_fp32=True, but the engine's head is in {stats['dtype']}: "
            "start the engine with fp32_head=True, or the server with --fp32-head"
        )
    if asked.get("context_length", stats["context_length"]) != stats["context_length"]:
        raise ValueError(
            f"vllm_max_model_length is {asked['context_length']}, but the engine's context_length is "
            f"{stats['context_length']}: set both to one, or leave the first unset"
        )
    if autocast_dtype(trainer) == torch.float16 and stats["dtype"] == "bfloat16":
        raise ValueError("the trainer computes in fp16 and the engine in the coarser bfloat16: give it dtype='float16'")


def _asked(trainer: Any, dtype: Any) -> dict[str, tuple[str, Any]]:
    """An option and its value for each of TRL's fields that is set. `dtype` is the engine's."""
    args = trainer.args
    asked: dict[str, tuple[str, Any]] = {}
    dtype = compute_dtype(trainer) if dtype == "auto" else dtype
    if getattr(args, "cast_lm_head_to_fp32", False) and dtype not in (torch.float32, "float32", "float"):
        asked["cast_lm_head_to_fp32"] = "fp32_head", True
    if getattr(args, "use_vllm", True):  # then the fields below are a real vLLM's, if there are any
        return asked
    for field, name in (
        ("vllm_max_model_length", "context_length"),
        ("vllm_gpu_memory_utilization", "mem_fraction_static"),
        ("vllm_model_impl", "model_impl"),
    ):
        default = getattr(type(args), field, None)
        value = getattr(args, field, default)
        if value != default:
            asked[field] = name, value
    return asked
