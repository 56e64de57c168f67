"""GPTQ. A layer has four parts, and weight[o, i] = scales[g, o] * (level[i, o] - zero[g, o]), g = g_idx[i]:

qweight  int32 [in * bits / 32, out]      levels, the first in a word's lowest bits
qzeros   int32 [groups, out * bits / 32]  zero points, packed alike
scales   float [groups, out]
g_idx    int32 [in]                       absent from the oldest files, whose groups are consecutive
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from rollout.common import checks
from rollout.weights.quantized.groups import check_g_idx, consecutive, in_groups, read_group_size, unpack
from rollout.weights.quantized.reader import FLOATS, Parts, Quantized, Settings, Shape, ceil_div, only, refuse

logger = logging.getLogger(__name__)

_DTYPES = {"qweight": ("I32",), "qzeros": ("I32",), "scales": FLOATS, "g_idx": ("I32", "I64")}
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

    def shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        groups = 1 if self.group_size == -1 else ceil_div(inputs, self.group_size)
        return {
            "qweight": (ceil_div(inputs * self.bits, 32), outputs),
            "qzeros": (groups, ceil_div(outputs * self.bits, 32)),
            "scales": (groups, outputs),
            "g_idx": (inputs,),
        }


class Gptq:
    method: ClassVar[str] = "gptq"
    format = "gptq"

    def __init__(self, settings: Settings) -> None:
        # The default and those of `dynamic`. A layer's shapes choose among them, not `dynamic`'s patterns: the first
        # pattern to match wins, and their order is lost when transformers sorts the keys of config.json.
        layouts = [_read_layout("", settings)]
        for pattern, overrides in checks.mapping("dynamic", settings.get("dynamic") or {}).items():
            if not pattern.startswith("-:"):  # those layers are stored plain
                where = f"dynamic[{pattern!r}]"
                layouts.append(_read_layout(f"{where}.", {**settings, **checks.mapping(where, overrides)}))
        self._layouts = list(dict.fromkeys(layouts))

        formats = {settings[key].lower() for key in ("checkpoint_format", "format") if settings.get(key)}
        if len(formats) > 1:
            raise ValueError("quantization_config contradicts itself: checkpoint_format and format differ")
        # Format "gptq" stores zero points less one, which matters for a zero point of 0. GPTQModel subtracts from whole
        # words, so that it borrows from the next; AutoGPTQ subtracts from each field.
        writers = checks.mapping("meta", settings.get("meta") or {}).get("quantizer")
        lowered = "words" if "gptqmodel" in str(writers).lower() else "fields"
        self._lowered = None if "gptq_v2" in formats else lowered

    def find(self, parts: Parts) -> dict[str, Quantized]:
        layers = parts.stems(*(f".{part}" for part in _DTYPES))
        return {f"{layer}.weight": self._take(parts, layer) for layer in layers}

    def _take(self, parts: Parts, layer: str) -> Quantized:
        present = [part for part in _DTYPES if part != "g_idx" or f"{layer}.g_idx" in parts.left]
        shapes = {part: parts.take(f"{layer}.{part}", _DTYPES[part]) for part in present}
        layout, (outputs, inputs) = self._fit(layer, shapes)

        def read() -> tuple[Tensor, Tensor, Tensor]:
            levels = unpack(parts.read(f"{layer}.qweight").T, layout.bits)[:, :inputs]
            zeros = self._zeros(layer, parts.read(f"{layer}.qzeros"), layout.bits)[:, :outputs]
            return levels, zeros.T, parts.read(f"{layer}.scales").T

        def read_g_idx() -> Tensor:
            g_idx = parts.read(f"{layer}.g_idx") if "g_idx" in present else consecutive(inputs, layout.group_size)
            return check_g_idx(f"{layer}.g_idx", g_idx, shapes["scales"][0])

        return in_groups((outputs, inputs), layout.bits, parts.headers[f"{layer}.scales"].dtype, read, read_g_idx)

    def _fit(self, layer: str, shapes: Mapping[str, Shape]) -> tuple[_Layout, tuple[int, int]]:
        """The layer's layout and its [out, in]."""
        fits = {}
        if len(shapes["qweight"]) == 2 and all(shapes.values()):
            words, outputs = shapes["qweight"]
            for layout in self._layouts:
                inputs = shapes["g_idx"][0] if "g_idx" in shapes else words * 32 // layout.bits
                if shapes.items() <= layout.shapes(outputs, inputs).items():
                    fits[layout] = outputs, inputs
        if not fits:
            found = ", ".join(f"{part} {list(shape)}" for part, shape in shapes.items())
            allowed = " or ".join(f"bits={each.bits}, group_size={each.group_size}" for each in self._layouts)
            raise ValueError(f"the GPTQ layer {layer} has {found}, which does not fit {allowed}")
        if "g_idx" not in shapes and shapes["scales"][0] > 1 and (len(fits) > 1 or next(iter(fits)).desc_act):
            raise ValueError(f"the GPTQ layer {layer} has no g_idx, and desc_act or dynamic leaves its groups unknown")
        return next(iter(fits.items()))

    def _zeros(self, layer: str, words: Tensor, bits: int) -> Tensor:
        if self._lowered == "words":
            return unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        zeros = unpack(words, bits)
        if self._lowered == "fields":
            zeros = (zeros + 1) & (2**bits - 1)
            # AutoGPTQ packs -1 unmasked, which overwrites the rest of its word for good.
            if (zeros.unflatten(1, (-1, 32 // bits))[..., :-1] == 0).any():
                logger.warning("%s has zero points that overflowed when packed, so some weights may be off", layer)
        return zeros


def _read_layout(where: str, settings: Settings) -> _Layout:
    for key in ("quant_method", "method"):
        only(settings, key, "gptq", where=where)
    for key in ("checkpoint_format", "format"):
        only(settings, key, "gptq", "gptq_v2", where=where)
    only(settings, "pack_dtype", "int32", "torch.int32", where=where)
    only(settings, "bits", "4", "8", where=where)
    refuse(settings, _REFUSED, where)
    bits = checks.integer(f"GPTQ's {where}bits", settings.get("bits"))
    return _Layout(bits, read_group_size(settings, -1, where), bool(settings.get("desc_act")))
