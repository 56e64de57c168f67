"""One pass over tensors that have not moved yet: whether they are finite, and whether they have changed."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def magnitudes(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Each tensor's largest absolute value. Raises ValueError for one that cannot be a weight."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{name} has dtype {tensor.dtype}; weights must be floats of 16 bits or more")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values")
    sizes = _measure(tensors, _largest)
    for name, size in sizes.items():
        if not math.isfinite(size):
            raise ValueError(f"{name} holds NaN or infinity")
    return {name: float(size) for name, size in sizes.items()}


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Sums of the bits. A version counter would miss a write through `.data`, which is how most libraries write."""
    return _measure(tensors, lambda group: [*map(_fingerprint, group)])


@torch.no_grad()
def _measure(tensors: Mapping[str, Tensor], measure: Callable[[list[Tensor]], list[Tensor]]) -> dict[str, float]:
    """Waits for a device once for each dtype, not for each tensor."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(name)
    values: dict[str, float] = dict.fromkeys(tensors, 0)
    for names in groups.values():
        values.update(zip(names, torch.stack(measure([tensors[name] for name in names])).tolist(), strict=True))
    return values


def _largest(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, math.inf))  # a few launches for all of them
    return [torch.stack(tensor.aminmax()).abs().max() for tensor in tensors]


def _fingerprint(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1).contiguous().view(torch.uint8)
    if rows.shape[1] % 8 == rows.storage_offset() % 8 == 0:
        rows = rows.view(torch.int64)
    # Each row has a factor of its own, so that moving rows shows too. The factors are odd, so none hides a bit.
    return (rows.sum(1) * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum()
