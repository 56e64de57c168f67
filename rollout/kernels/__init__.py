"""Each folder is an operator: `reference.py` is in torch, and `triton.py` has GPU kernels with the same arguments.

They are apart so that the CPU path runs where Triton is not installed. The engine's write into tensors that the caller
owns, so a captured graph allocates nothing. The references of `gemm`'s epilogues are in `layers`.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from torch import Tensor


class Kernels(NamedTuple):
    embedding: ModuleType
    layers: ModuleType
    latent: ModuleType
    gated_delta: ModuleType
    short_conv: ModuleType
    mamba2: ModuleType
    moe: ModuleType
    lora: ModuleType
    sampling: ModuleType
    speculative: ModuleType
    details: ModuleType
    bitmask: ModuleType
    batch_invariant: bool  # a token's sums run in an order that the rest of the batch does not affect


def load_kernels(triton: bool, batch_invariant: bool) -> Kernels:
    implementation = "triton" if triton else "reference"
    paths = {operator: f"{operator}.{implementation}" for operator in Kernels._fields[:-1]}
    if batch_invariant and not triton:
        paths["layers"] = paths["moe"] = "layers.batch_invariant"
    modules = {operator: import_module(f"{__name__}.{path}") for operator, path in paths.items()}
    return Kernels(**modules, batch_invariant=batch_invariant)


def for_tensor(operator: str, x: Tensor) -> ModuleType:
    """An operator that is called without an engine's backend, for the device of `x`."""
    return import_module(f"{__name__}.{operator}.{'triton' if x.is_cuda and x.numel() else 'reference'}")
