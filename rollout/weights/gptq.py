"""GPTQ checkpoints, read as the plain weights that they stand for.

A quantised layer is stored in four parts, and weight[o, i] = scales[g, o] * (level[i, o] - zero[g, o]), g = g_idx[i]:

    qweight  int32 [in * bits / 32, out]      levels, the first in a word's lowest bits
    qzeros   int32 [groups, out * bits / 32]  zero points, packed alike
    scales   float [groups, out]
    g_idx    int32 [in]                       absent from the oldest files, whose groups are consecutive
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rollout.common import checks
from rollout.models.layout import EMBEDDING

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_BLOCK = 1 << 18  # weights dequantised at a time, so that temporaries stay in the cache
_REFUSED = {
    "adapter": "an EoRA adapter",
    "rotation": "rotated weights",
    "activation": "quantised activations",
    "is_marlin_format": "Marlin packing",
}


@dataclass(frozen=True)
class _Layout:
    bits: int
    group_size: int  # -1: one group
    desc_act: bool

    def parts(self, outputs: int, inputs: int) -> dict[str, Shape]:
        groups = 1 if self.group_size == -1 else -(-inputs // self.group_size)
        return {
            "qweight": (-(-inputs * self.bits // 32), outputs),
            "qzeros": (groups, -(-outputs * self.bits // 32)),
            "scales": (groups, outputs),
            "g_idx": (inputs,),
        }


@dataclass(frozen=True)
class Gptq:
    # The default and those of `dynamic`. A layer's shapes choose among them, not `dynamic`'s patterns: the first
    # pattern to match wins, and their order is lost when transformers sorts the keys of config.json.
    layouts: tuple[_Layout, ...]
    # Format "gptq" stores zero points less one, which matters for a zero point of 0. GPTQModel subtracts from whole
    # words, so that it borrows from the next; AutoGPTQ subtracts from each field.
    lowered: Literal["words", "fields"] | None

    def shapes(self, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The plain model's names and shapes, from those in the files."""
        plain: dict[str, Shape] = {}
        layers: dict[str, dict[str, Shape]] = {}
        for name, shape in stored.items():
            layer, _, part = name.rpartition(".")
            if part in _PARTS:
                layers.setdefault(layer, {})[part] = tuple(shape)
            else:
                plain[name] = shape
        for layer, parts in layers.items():
            if f"{layer}.weight".endswith(EMBEDDING):
                raise ValueError(f"GPTQ with a quantised embedding ({layer}) is not supported")
            if f"{layer}.weight" in plain:
                raise ValueError(f"{layer} is stored both as a plain weight and as GPTQ's {', '.join(parts)}")
            plain[f"{layer}.weight"] = self._fit(layer, parts)[1]
        return plain

    def read(self, name: str, stored: Callable[[str], Tensor]) -> Tensor:
        """One of the names of `shapes`, in fp32 if it was quantised. `stored` raises KeyError for what it lacks."""
        layer, _, kind = name.rpartition(".")
        parts = {}
        for part in _PARTS if kind == "weight" else ():
            try:
                parts[part] = stored(f"{layer}.{part}")
            except KeyError:
                continue
        return self._dequantize(layer, parts) if parts else stored(name)

    def _fit(self, layer: str, parts: Mapping[str, Shape]) -> tuple[_Layout, tuple[int, int]]:
        """The layer's layout and its [out, in]."""
        missing = [part for part in _PARTS[:3] if part not in parts]
        if missing:
            raise ValueError(f"the GPTQ layer {layer} has no {', '.join(missing)}")
        fits = {}
        if len(parts["qweight"]) == 2 and all(shape and all(shape) for shape in parts.values()):
            words, outputs = parts["qweight"]
            for layout in self.layouts:
                inputs = parts["g_idx"][0] if "g_idx" in parts else words * 32 // layout.bits
                if parts.items() <= layout.parts(outputs, inputs).items():
                    fits[layout] = outputs, inputs
        if not fits:
            found = ", ".join(f"{part} {list(shape)}" for part, shape in parts.items())
            allowed = " or ".join(f"bits={each.bits}, group_size={each.group_size}" for each in self.layouts)
            raise ValueError(f"the GPTQ layer {layer} has {found}, which does not fit {allowed}")
        if "g_idx" not in parts and parts["scales"][0] > 1 and (len(fits) > 1 or next(iter(fits)).desc_act):
            raise ValueError(f"the GPTQ layer {layer} has no g_idx, and desc_act or dynamic leaves its groups unknown")
        return next(iter(fits.items()))

    def _dequantize(self, layer: str, parts: Mapping[str, Tensor]) -> Tensor:
        layout, (outputs, inputs) = self._fit(layer, {part: tuple(tensor.shape) for part, tensor in parts.items()})
        for part, tensor in parts.items():
            wanted = (torch.int32, torch.int64) if part == "g_idx" else (torch.int32,)
            if not (tensor.is_floating_point() if part == "scales" else tensor.dtype in wanted):
                raise ValueError(f"{layer}.{part} is {tensor.dtype}, which is not how GPTQ stores it")
        if "g_idx" in parts:
            groups = parts["g_idx"].long()
        else:
            groups = torch.arange(inputs) // (inputs if layout.group_size == -1 else layout.group_size)
        if groups.min() < 0 or groups.max() >= len(parts["scales"]):
            raise ValueError(f"{layer}.g_idx names groups outside the {len(parts['scales'])} that have scales")

        zeros = self._zeros(layer, parts["qzeros"], layout.bits)[:, :outputs].T.float().contiguous()  # [out, groups]
        scales = parts["scales"].T.float().contiguous()
        weight = torch.empty(outputs, inputs, dtype=torch.float32)
        step = max(_BLOCK // inputs, 1)
        for start in range(0, outputs, step):
            rows = slice(start, start + step)
            block = weight[rows].copy_(_unpack(parts["qweight"][:, rows].T, layout.bits)[:, :inputs])
            index = groups.expand_as(block)
            block.sub_(zeros[rows].gather(1, index)).mul_(scales[rows].gather(1, index))
        return weight

    def _zeros(self, layer: str, words: Tensor, bits: int) -> Tensor:
        if self.lowered == "words":
            return _unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        zeros = _unpack(words, bits)
        if self.lowered == "fields":
            zeros = (zeros + 1) & (2**bits - 1)
            # AutoGPTQ packs -1 unmasked, which overwrites the rest of its word for good.
            if (zeros.unflatten(1, (-1, 32 // bits))[..., :-1] == 0).any():
                logger.warning("%s has zero points that overflowed when packed, so some weights may be off", layer)
        return zeros


def _unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] to uint8 [rows, n * 32 / bits], on a little-endian host."""
    octets = words.flatten().contiguous().view(torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1)).view(len(words), -1)


def read_quantization(settings: Mapping[str, Any] | None) -> Gptq | None:
    """From config.json's quantization_config or the contents of quantize_config.json."""
    if settings is None or not (settings := checks.mapping("quantization_config", settings)):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older ones name no method
        settings = {"quant_method": "bitsandbytes"}
    if settings.get("quant_method") is None:
        raise ValueError("quantization_config has no quant_method; of quantised checkpoints, only GPTQ is supported")
    layouts = [_read_layout("", settings)]
    for pattern, overrides in checks.mapping("dynamic", settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:"):  # those layers are stored plain
            where = f"dynamic[{pattern!r}]"
            layouts.append(_read_layout(f"{where}.", {**settings, **checks.mapping(where, overrides)}))

    formats = {settings[key].lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    if len(formats) > 1:
        raise ValueError("quantization_config contradicts itself: checkpoint_format and format differ")
    writers = checks.mapping("meta", settings.get("meta") or {}).get("quantizer")
    lowered: Literal["words", "fields"] = "words" if "gptqmodel" in str(writers).lower() else "fields"
    return Gptq(tuple(dict.fromkeys(layouts)), None if "gptq_v2" in formats else lowered)


def _read_layout(where: str, settings: Mapping[str, Any]) -> _Layout:
    def only(key: str, *supported: str) -> None:
        if settings.get(key) is not None and str(settings[key]).lower() not in supported:
            raise ValueError(
                f"quantisation with {where}{key}={settings[key]!r} is not supported, only {' or '.join(supported)}"
            )

    only("quant_method", "gptq")
    only("method", "gptq")
    only("checkpoint_format", "gptq", "gptq_v2")
    only("format", "gptq", "gptq_v2")
    only("pack_dtype", "int32", "torch.int32")
    only("bits", "4", "8")
    for key, meaning in _REFUSED.items():
        if settings.get(key):
            raise ValueError(f"GPTQ with {meaning} ({where}{key}) is not supported")
    group_size = checks.integer(f"GPTQ's {where}group_size", settings.get("group_size", -1), low=-1)
    if group_size == 0:
        raise ValueError(f"GPTQ's {where}group_size must be positive or -1, not 0")
    bits = checks.integer(f"GPTQ's {where}bits", settings.get("bits"))
    return _Layout(bits, group_size, bool(settings.get("desc_act")))
