"""Regions: address ranges that outlive the memory behind them, so that tensors and CUDA graphs survive a release."""

from __future__ import annotations

import torch

from rollout.memory.region import Region, gib

__all__ = ["Region", "gib", "new_region"]


def new_region(device: torch.device, name: str) -> Region:
    """An empty region, with addresses for as much memory as the device has."""
    if device.type == "cuda":
        from rollout.memory.cuda import CudaRegion

        return CudaRegion(device, name)
    from rollout.memory.host import HostRegion

    return HostRegion(device, name)
