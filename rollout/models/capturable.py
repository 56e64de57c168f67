"""Whether code that is not ours can go into a CUDA graph. A capture that fails leaves torch's allocator in disorder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def why_not_capturable(work: Callable[[], object], device: torch.device) -> str | None:
    """Runs it once. Names its first operator that makes the host and the device wait for each other."""
    with _Watcher(device) as watcher:
        work()
    return watcher.found


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.found: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operators arrive whole
            result = operator.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = operator(*args, **kwargs)
            tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
            if _waits(operator, args) or any(each.device != self._device for each in tensors):
                self.found = self.found or operator.name()
        return result


def _waits(operator: Any, args: Any) -> bool:
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    # `lift_fresh` has copied Python's values. A grouped GEMM reads its offsets on most GPUs; a library's operator may.
    if name == "lift_fresh" or "grouped_mm" in name or operator.namespace not in ("aten", "prims"):
        return True
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)
