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
    drafts: ModuleType
    fixed: bool  # a token's sums are to run in an order that no other token has a say in


def load_kernels(triton: bool, fixed: bool) -> Kernels:
    names = {name: name + "_triton" * triton for name in Kernels._fields[:-1]}
    if fixed and not triton:
        names.update(layers="linewise", experts="linewise")
    return Kernels(**{field: import_module(f"{__name__}.{name}") for field, name in names.items()}, fixed=fixed)
