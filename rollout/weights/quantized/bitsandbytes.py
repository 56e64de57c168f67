"""bitsandbytes' NF4 and FP4. Counted along the flat weight, weight[n] = quant_map[level[n]] * absmax[n // blocksize]:

weight                                 any   [bytes / item size, 1]  levels, the first in a byte's high half
weight.absmax                          fp32  [blocks]
weight.quant_map                       fp32  [16]
weight.quant_state.bitsandbytes__TYPE  uint8                         JSON, with the shape and the block sizes

Under double quantisation absmax holds 8-bit levels, which nested_quant_map and nested_absmax decode in the same way.
The state's nested_offset is then added.
"""

from __future__ import annotations

import json
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from rollout.common import checks
from rollout.weights.quantized.reader import FLOATS, Parts, Quantized, Settings, ceil_div, only

_STATE = ".quant_state.bitsandbytes__"
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}


class Bitsandbytes:
    method: ClassVar[str] = "bitsandbytes"

    def __init__(self, settings: Settings) -> None:
        if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
            raise ValueError("bitsandbytes in 8 bits (load_in_8bit) is not supported, only its NF4 and FP4")
        only(settings, "bnb_4bit_quant_type", "nf4", "fp4")
        self.format = str(settings.get("bnb_4bit_quant_type") or "fp4").lower()

    def find(self, parts: Parts) -> dict[str, Quantized]:
        names = parts.stems(".absmax", ".quant_map", f"{_STATE}nf4", f"{_STATE}fp4")
        return {name: self._take(parts, name) for name in names}

    def _take(self, parts: Parts, name: str) -> Quantized:
        where = f"{name}{_STATE}{self.format}"
        state = _take_state(parts, where)
        sizes = checks.listing(f"shape in {where}", state.get("shape"))
        shape = tuple(checks.integer(f"shape in {where}", size, low=1) for size in sizes)
        count = math.prod(shape)
        blocksize = checks.integer(f"blocksize in {where}", state.get("blocksize"), low=1)
        blocks = ceil_div(count, blocksize)
        nested = "nested_blocksize" in state or f"{name}.nested_absmax" in parts.left

        item_size = _STORAGE_BYTES.get(parts.left[name].dtype, 1) if name in parts.left else 1
        items = ceil_div(count, 2 * item_size)
        parts.take(name, _STORAGE_BYTES, (items, 1), (items,))
        parts.take(f"{name}.quant_map", ["F32"], (16,))
        parts.take(f"{name}.absmax", ["U8"] if nested else FLOATS, (blocks,))
        if nested:
            nested_size = checks.integer(f"nested_blocksize in {where}", state.get("nested_blocksize"), low=1)
            offset = checks.number(f"nested_offset in {where}", state.get("nested_offset"), -math.inf, math.inf)
            parts.take(f"{name}.nested_quant_map", ["F32"], (256,))
            parts.take(f"{name}.nested_absmax", FLOATS, (ceil_div(blocks, nested_size),))

        def dequantize() -> Tensor:
            absmax = parts.read(f"{name}.absmax")
            if nested:
                absmax = parts.read(f"{name}.nested_quant_map").index_select(0, absmax.int())
                absmax = _scale_blocks(absmax, parts.read(f"{name}.nested_absmax"), nested_size).add_(offset)
            quant_map = parts.read(f"{name}.quant_map")
            pairs = torch.cartesian_prod(quant_map, quant_map)  # [256, 2]: what each byte stands for
            values = pairs.index_select(0, parts.read(name).flatten().view(torch.uint8).int())
            return _scale_blocks(values.flatten()[:count], absmax, blocksize).view(shape)

        usual = blocksize >= 16 and blocksize.bit_count() == 1
        return Quantized(shape, dequantize, f"{self.format}/{blocksize}" if usual else None)


def _take_state(parts: Parts, name: str) -> dict[str, Any]:
    parts.take(name, ["U8"])
    try:
        state = json.loads(parts.read(name).numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not readable JSON: {error}") from error
    return checks.mapping(name, state)


def _scale_blocks(values: Tensor, absmax: Tensor, blocksize: int) -> Tensor:
    """In place. The last block may be short."""
    whole = len(values) // blocksize
    values[: whole * blocksize].view(whole, blocksize).mul_(absmax[:whole, None])
    values[whole * blocksize :].mul_(absmax[-1])
    return values
