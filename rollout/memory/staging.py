"""Copies between host and device that do not make the host wait."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    """A private host copy that can be sent to `device` asynchronously. torch keeps it until the transfer is over."""
    tensor = torch.from_numpy(np.array(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same, for values that are too many to be copied once more."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def upload_into(target: Tensor, values: Any) -> None:
    target.copy_(staged(values, target.device), non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, valid once the stream has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
