"""Chooses each rank's device, and the dtype that they all compute in."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from rollout.common.options import EngineOptions


def place(options: EngineOptions, model_device: torch.device | None) -> list[torch.device]:
    """This machine's devices: those of the first replica's ranks, then those of the next."""
    tp, dp, nodes = options.tp_size, options.dp_size, options.nnodes
    count = tp * dp // nodes
    if options.devices is None:
        first = pick_device(options, model_device)
        devices = [first if first.type == "cpu" else torch.device("cuda", first.index + i) for i in range(count)]
    else:
        devices = [*map(_resolve_device, options.devices)]
    if len(devices) != count:
        raise ValueError(f"devices has {len(devices)} entries, but this machine is to run {count} ranks")
    if len({device.type for device in devices}) > 1:
        raise ValueError("devices must be all GPUs, or all the CPU")
    if devices[0].type == "cuda" and devices[-1].index >= (present := torch.cuda.device_count()):
        raise ValueError(
            f"tp_size={tp} and dp_size={dp} need {count} GPUs here, from {devices[0]} on, but torch sees {present}. "
            "Choose others with devices=[...]"
        )
    return devices


def pick_device(options: EngineOptions, model_device: torch.device | None) -> torch.device:
    device = options.device
    if device is None and model_device is not None and model_device.type == "cuda":
        device = model_device
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return _resolve_device(device)


def pick_dtype(options: EngineOptions, model_dtype: torch.dtype | None, devices: Sequence[torch.device]) -> torch.dtype:
    dtype = options.dtype or model_dtype or torch.float32
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"the model's dtype is {dtype}; pass dtype='float32', 'bfloat16' or 'float16'")
    if dtype != torch.bfloat16:
        return dtype
    old = [device for device in devices if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)]
    if old and options.dtype is not None:
        raise ValueError(f"{old[0]} has no bfloat16, which needs compute capability 8.0: pass dtype='float16'")
    return torch.float16 if old else dtype


def _resolve_device(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {str(device)!r}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
