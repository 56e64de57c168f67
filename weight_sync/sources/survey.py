"""One pass over tensors that have not moved yet: whether they are finite, and whether they have changed."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_ROW_BYTES = 8 * 1021  # a prime number of words, so that the table's columns are not the tensor's


def magnitudes(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Each tensor's largest absolute value. Raises ValueError for one that cannot be a weight."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ValueError(f"{name} has dtype {tensor.dtype}; weights must be floats of 16 bits or more")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values")
    sizes = _measure(tensors, _largest)
    for name, size in sizes.items():
        if size == math.inf and not tensors[name].ndim and name.endswith(("_min", "_max")):
            sizes[name] = 0  # the bound of a clamp that is not in use, as in Gemma 4's towers
        elif not math.isfinite(size):
            raise ValueError(f"{name} holds NaN or infinity")
    return {name: float(size) for name, size in sizes.items()}


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Sums of the bits. A version counter would miss a write through `.data`, which is how most libraries write."""
    return _measure(tensors, _fingerprints)


def _measure(tensors: Mapping[str, Tensor], measure: Callable[[list[Tensor]], list[Tensor]]) -> dict[str, float]:
    """Waits for a device once for each dtype, not for each tensor."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(name)
    values: dict[str, float] = dict.fromkeys(tensors, 0)
    for names in groups.values():
        measured = measure([tensors[name].detach() for name in names])
        values.update(zip(names, torch.stack(measured).tolist(), strict=True))
    return values


def _largest(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, math.inf))  # a few launches for all of them
    return [torch.stack(tensor.aminmax()).abs().max() for tensor in tensors]


def _fingerprints(tensors: list[Tensor]) -> list[Tensor]:
    most = 2 * _ROW_BYTES + max(tensor.nbytes for tensor in tensors) // _ROW_BYTES
    factors = torch.arange(1, most, device=tensors[0].device)
    for _ in range(2):  # irregular, so that no pattern of changes cancels
        factors = _fold(factors * 0x5851F42D4C957F2D)
    factors |= 1  # and odd, so that none hides a bit
    return [(_fold(sums) * factors[: len(sums)]).sum() for sums in map(_sums, tensors)]


def _fold(words: Tensor) -> Tensor:
    """Without it, two changes of a top bit, which is a sign, would cancel."""
    return words ^ (words >> 32)


def _sums(tensor: Tensor) -> Tensor:
    """Lays the words out as a table. What one row's sum misses, such as a swap, shows in the sums of the columns."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    start = -data.storage_offset() % 8  # a shard can begin anywhere
    end = start + max(0, len(data) - start) // _ROW_BYTES * _ROW_BYTES
    pieces = [data[:start], data[end:]]
    if end > start:
        table = data[start:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
        pieces += [table.sum(0), table.sum(1)]
    return torch.cat(pieces).long()
