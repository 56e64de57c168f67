"""compressed-tensors, which llm-compressor writes. FP8 layers have a weight and a weight_scale, and integer ones:

weight_packed      int32 [out, in * bits / 32]      levels plus 2 ** (bits - 1), the first in a word's lowest bits
weight_shape       int64 [2]                        out and in
weight_scale       float [out, groups]              or [1], for the whole tensor
weight_zero_point  int32 [out * bits / 32, groups]  if asymmetric; packed alike, or as int8 in the scales' shape
weight_g_idx       int32 [in]                       if actorder is "group"
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rollout.common import checks
from rollout.weights.quantized.fp8 import FP8, WHOLE, Block, count_blocks, read_block, take_fp8
from rollout.weights.quantized.groups import check_g_idx, consecutive, in_groups, read_group_size, unpack
from rollout.weights.quantized.reader import FLOATS, Parts, Quantized, Settings, ceil_div, only, refuse

_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized")
_REFUSED = {
    "transform_config": "transforms",
    "kv_cache_scheme": "a calibrated KV cache",
    "moe_sparsity_config": "sparse experts",
}


@dataclass(frozen=True)
class _Scheme:
    """One of the config_groups."""

    targets: tuple[str, ...]
    format: str  # fp8 or int
    bits: int
    block: Block
    symmetric: bool
    has_g_idx: bool

    def names(self, layer: str) -> bool:
        """A target may also be a module's class, which the files do not tell."""
        return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in self.targets)


class CompressedTensors:
    method: ClassVar[str] = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        refuse(settings, _REFUSED)
        sparsity = checks.mapping("sparsity_config", settings.get("sparsity_config") or {})
        only(sparsity, "format", "dense", where="sparsity_config.")  # whose zeros are stored like any other weight
        only(settings, "format", *_FORMATS, "mixed-precision")
        only(settings, "quantization_status", "compressed", "frozen")
        groups = checks.mapping("config_groups", settings.get("config_groups"))
        self._schemes = [_read_scheme(f"config_groups[{name!r}]", group, settings) for name, group in groups.items()]
        formats = {scheme.format for scheme in self._schemes}
        if len(formats) != 1:
            raise ValueError("compressed-tensors' config_groups must be all FP8 or all integers")
        self.format = formats.pop()

    def find(self, parts: Parts) -> dict[str, Quantized]:
        layers = parts.stems(".weight_packed", ".weight_scale")
        layers += [layer for layer in parts.stems(".weight") if parts.left[f"{layer}.weight"].dtype in FP8]
        found = {}
        for layer in dict.fromkeys(layers):
            scheme = self._scheme_of(parts, layer)
            if self.format == "fp8":
                found[f"{layer}.weight"] = take_fp8(parts, f"{layer}.weight", f"{layer}.weight_scale", scheme.block)
            else:
                found[f"{layer}.weight"] = _take_packed(parts, layer, scheme)
            parts.drop([f"{layer}.input_scale", f"{layer}.input_zero_point"])
        return found

    def _scheme_of(self, parts: Parts, layer: str) -> _Scheme:
        """Of those whose targets name the layer, or else of all, the one that fits its parts."""
        schemes = [scheme for scheme in self._schemes if scheme.names(layer)] or self._schemes
        if len(schemes) == 1:
            return schemes[0]
        shape = parts.shape(f"{layer}.weight", ndim=2) if self.format == "fp8" else _plain_shape(parts, layer)
        grid = (1, 1, *parts.shape(f"{layer}.weight_scale"))[-2:]
        fitting = [
            scheme
            for scheme in schemes
            if count_blocks(scheme.block, *shape) == grid
            and scheme.symmetric != (f"{layer}.weight_zero_point" in parts.left)
            and (self.format == "fp8" or parts.shape(f"{layer}.weight_packed", 2)[1] == _words(shape[1], scheme))
        ]
        return min(fitting, key=lambda scheme: scheme.has_g_idx, default=schemes[0])


def _words(count: int, scheme: _Scheme) -> int:
    return ceil_div(count * scheme.bits, 32)


def _plain_shape(parts: Parts, layer: str) -> tuple[int, int]:
    name = f"{layer}.weight_shape"
    parts.shape(name, ndim=1)
    return read_block(name, parts.read(name))


def _take_packed(parts: Parts, layer: str, scheme: _Scheme) -> Quantized:
    packed, scale, zero_point, g_idx = (f"{layer}.weight_{part}" for part in ("packed", "scale", "zero_point", "g_idx"))
    parts.shape(packed)  # a layer that is not packed at all lacks this first
    outputs, inputs = _plain_shape(parts, layer)
    grid = count_blocks(scheme.block, outputs, inputs)
    parts.take(f"{layer}.weight_shape", ["I64", "I32"])
    parts.take(packed, ["I32"], (outputs, _words(inputs, scheme)))
    scale_shape = parts.take(scale, FLOATS, grid, *([(), (1,)] if scheme.block == WHOLE else []))
    packed_zeros = zero_point not in parts.left or parts.left[zero_point].dtype != "I8"
    if not scheme.symmetric:
        parts.take(zero_point, ["I32", "I8"], (_words(outputs, scheme), grid[1]) if packed_zeros else scale_shape)
    elif zero_point in parts.left:
        raise ValueError(f"{zero_point} contradicts quantization_config, which says that the weights are symmetric")
    reordered = scheme.has_g_idx or g_idx in parts.left
    if reordered:
        parts.take(g_idx, ["I32", "I64"], (inputs,))

    def read() -> tuple[Tensor, Tensor, Tensor]:
        middle = 2 ** (scheme.bits - 1)
        if scheme.symmetric:
            zeros = torch.full(grid, middle)
        elif packed_zeros:
            zeros = unpack(parts.read(zero_point).T, scheme.bits)[:, :outputs].T
        else:
            zeros = parts.read(zero_point).view(grid).int() + middle
        levels = unpack(parts.read(packed), scheme.bits)[:, :inputs]
        return levels, zeros.expand(outputs, -1), parts.read(scale).view(grid).expand(outputs, -1)

    def read_g_idx() -> Tensor:
        return check_g_idx(g_idx, parts.read(g_idx), grid[1]) if reordered else consecutive(inputs, scheme.block[1])

    return in_groups((outputs, inputs), scheme.bits, parts.headers[scale].dtype, read, read_g_idx)


def _read_scheme(name: str, group: Settings, settings: Settings) -> _Scheme:
    group = checks.mapping(name, group)
    only(group, "format", *_FORMATS, where=f"{name}.")
    refuse(group, {"output_activations": "quantised outputs"}, f"{name}.")
    inputs = checks.mapping(f"{name}.input_activations", group.get("input_activations") or {})
    only(inputs, "num_bits", "8", where=f"{name}.input_activations.")
    targets = [checks.string(f"{name}.targets", each) for each in checks.listing("targets", group.get("targets") or [])]
    for pattern in (target[3:] for target in targets if target.startswith("re:")):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{name}.targets has {pattern!r:.80}, which is no regular expression: {error}") from error

    where = f"{name}.weights."
    weights = {"type": "int", "num_bits": 8, **checks.mapping(where[:-1], group.get("weights"))}
    packed = (group.get("format") or settings.get("format")) == "pack-quantized"
    only(weights, "type", "int" if packed else "float", where=where)
    only(weights, "num_bits", *(("4", "8") if packed else ("8",)), where=where)
    only(weights, "strategy", "tensor", "channel", "group", *(() if packed else ("block",)), where=where)
    refuse(weights, {"dynamic": "scales that are not stored", "sub_block_structure": "blocks within blocks"}, where)
    has_g_idx = weights.get("actorder") in (True, "group", "dynamic")
    if not packed:
        only(weights, "symmetric", "true", where=where)
        refuse({"actorder": has_g_idx}, {"actorder": "reordered FP8 groups"}, where)
    bits = checks.integer(f"{where}num_bits", weights["num_bits"])
    symmetric = bool(weights.get("symmetric", True))
    return _Scheme(tuple(targets), "int" if packed else "fp8", bits, _block_of(weights, where), symmetric, has_g_idx)


def _block_of(weights: Settings, where: str) -> Block:
    strategy = str(weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")).lower()
    if strategy == "block":
        return read_block(f"{where}block_structure", weights.get("block_structure"))
    if strategy == "group":
        return 1, read_group_size(weights, 0, where)
    return (1, -1) if strategy == "channel" else WHOLE
