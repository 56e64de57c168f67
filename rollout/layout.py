"""Which device each rank of each replica has."""

from __future__ import annotations

import torch

from rollout.config import EngineOptions


def place(options: EngineOptions, model_device: torch.device | None) -> list[torch.device]:
    """This machine's devices: those of the first replica's ranks, then those of the next."""
    tp, dp, nodes = options.tp_size, options.dp_size, options.nnodes
    count = tp * dp // nodes
    if options.devices is None:
        first = options.pick_device(model_device)
        devices = [first if first.type == "cpu" else torch.device("cuda", first.index + i) for i in range(count)]
    else:
        devices = [*map(options.resolve_device, options.devices)]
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
