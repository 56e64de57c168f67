"""Each module holds torch references, and its `_triton` twin holds the GPU kernels with the same arguments.

The twins are apart so that the CPU path runs where Triton is not installed. Everything writes into tensors that the
caller owns: a captured graph then allocates nothing.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Kernels(NamedTuple):
    rows: ModuleType
    layers: ModuleType
    experts: ModuleType
    lora: ModuleType
    sampler: ModuleType


def load_kernels(triton: bool) -> Kernels:
    return Kernels(*(import_module(f"{__name__}.{name}{'_triton' * triton}") for name in Kernels._fields))
