"""Attention back ends behind one protocol."""

from __future__ import annotations

from importlib.util import find_spec

import torch

from rollout.attention.protocol import Attention, Setup

__all__ = ["Attention", "Setup", "choose_backend", "create_backend"]


def choose_backend(name: str, device: torch.device) -> str:
    """Resolve "auto", and refuse a back end that cannot run here."""
    if name == "auto":
        name = "triton" if device.type == "cuda" else "torch"
    if name == "flashinfer" and device.type != "cuda":
        raise ValueError("attention_backend='flashinfer' needs a CUDA device")
    for package in {"triton" if device.type == "cuda" else name, name}:
        if find_spec(package) is None:
            raise ValueError(f"attention_backend={name!r} on {device} needs the {package} package, which is missing")
    return name


def create_backend(name: str, setup: Setup) -> Attention:
    if name == "triton":
        from rollout.attention.triton import TritonAttention

        return TritonAttention(setup)
    if name == "flashinfer":
        from rollout.attention.flashinfer import FlashInferAttention

        return FlashInferAttention(setup)
    from rollout.attention.torch import TorchAttention

    return TorchAttention(setup)
