"""A stored matrix is its codes [..., out, in or in / 2] and its scales [..., out, groups or 2 * groups]."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels import torch_gemm
from rollout.kernels.formats import ROW, QuantFormat, levels_of
from rollout.kernels.fp8.reference import LARGEST

# An FP8 number of each mantissa, as large as it can be.
_FP8_PEAKS = (448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0)


def gemm(
    format: QuantFormat, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    torch_gemm.gemm(x, dequantize(weight, scales, format).to(x.dtype), None, bias, out, accumulate)


def dequantize(codes: Tensor, scales: Tensor, format: QuantFormat) -> Tensor:
    """In fp32."""
    table = _values_of_bytes(format, codes.device)
    values = table.index_select(0, codes.flatten().int()).view(torch.float32).view(*codes.shape[:-1], -1)
    groups, (factors, zeros) = _grouped(values, format), unpack_scales(scales, format)
    if zeros is not None:
        groups.sub_(zeros[..., None])
    return groups.mul_(factors[..., None]).flatten(-2)[..., : values.shape[-1]]


def unpack_scales(scales: Tensor, format: QuantFormat) -> tuple[Tensor, Tensor | None]:
    """The scales and the zero points, each fp32 [..., out, groups]."""
    if format.has_zero_points:
        return scales[..., ::2].float(), scales[..., 1::2].float()
    return (scales.view(torch.float8_e8m0fnu) if format.kind == "mxfp4" else scales).float(), None


@cache
def _values_of_bytes(format: QuantFormat, device: torch.device) -> Tensor:
    """[256]. In a 4-bit format a byte is two values, the first in its high bits, which come as one int64."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    if format.codes_per_byte == 1:
        return (codes.view(torch.float8_e4m3fn) if format.kind == "fp8" else codes).float().to(device)
    levels = levels_of(format, device)
    if levels is None:
        levels = codes[:16].float().to(device)
    return torch.cartesian_prod(levels, levels).view(torch.int64)[:, 0]


def quantize_fp8(values: Tensor, format: QuantFormat, search: bool) -> tuple[Tensor, Tensor]:
    """A group's largest value becomes FP8's. With `search` it becomes whichever of the peaks loses least.

    Values that have been FP8 under a coarser scale are then kept exactly: one peak has their largest's mantissa.
    """
    groups = _grouped(values.float(), format)
    largest = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-30)

    def codes_under(scales: Tensor) -> Tensor:
        return (groups / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)

    scales = largest / LARGEST
    if search:
        options = torch.stack([largest / peak for peak in _FP8_PEAKS])
        errors = [(codes_under(each).float() * each - groups).abs_().sum(-1, keepdim=True) for each in options]
        scales = options.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    return codes_under(scales).view(torch.uint8).flatten(-2)[..., : values.shape[-1]], scales[..., 0]


def quantize_4bit(values: Tensor, format: QuantFormat) -> tuple[Tensor, Tensor]:
    """Values that have been in this format are kept exactly, because a group's largest is its scale."""
    levels = levels_of(format, values.device)
    assert levels is not None
    ordered, order = levels.sort()
    groups = _grouped(values.float(), format)
    largest = groups.abs().amax(-1, keepdim=True)

    def nearest(scales: Tensor) -> tuple[Tensor, Tensor]:
        indices = torch.bucketize((groups / scales).nan_to_num_(), (ordered[1:] + ordered[:-1]) / 2, out_int32=True)
        return order.to(torch.uint8)[indices], (ordered[indices] * scales - groups).abs_().sum(-1, keepdim=True)

    # Double quantisation can round a very small scale to below zero, and NF4's levels are not symmetric.
    (codes, error), (mirrored, mirrored_error) = nearest(largest), nearest(-largest)
    negative = mirrored_error < error
    first, second = torch.where(negative, mirrored, codes).flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return first << 4 | second, torch.where(negative, -largest, largest)[..., 0]


def _grouped(values: Tensor, format: QuantFormat) -> Tensor:
    """[..., groups, group]. The last is filled up with zeros."""
    if format.group == ROW:
        return values[..., None, :]
    missing = -values.shape[-1] % format.group
    return (functional.pad(values, (0, missing)) if missing else values).unflatten(-1, (-1, format.group))
