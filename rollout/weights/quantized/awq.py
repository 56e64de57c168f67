"""AWQ in its GEMM packing. weight[o, i] = scales[g, o] * (level[i, o] - zero[g, o]), g = i // group_size:

qweight  int32 [in, out / 8]      4-bit levels: a word's four even outputs, then its four odd ones
qzeros   int32 [groups, out / 8]  zero points, packed alike
scales   float [groups, out]
"""

from __future__ import annotations

from functools import partial
from typing import ClassVar

from torch import Tensor

from rollout.weights.quantized.groups import consecutive, in_groups, read_group_size, unpack
from rollout.weights.quantized.reader import FLOATS, Parts, Quantized, Settings, ceil_div, only, refuse


class Awq:
    method: ClassVar[str] = "awq"
    format = "awq"

    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format", "checkpoint_format"):  # as AutoAWQ, transformers and GPTQModel call it
            only(settings, key, "gemm")
        only(settings, "bits", "4")
        only(settings, "zero_point", "true")
        if settings.get("backend") == "llm-awq":
            raise ValueError("AWQ with backend='llm-awq' has another packing than GEMM, and is not supported")
        refuse(settings, {"adapter": "an EoRA adapter", "rotation": "rotated weights", "desc_act": "reordered inputs"})
        self._group_size = read_group_size(settings, 128)

    def find(self, parts: Parts) -> dict[str, Quantized]:
        return {f"{layer}.weight": self._take(parts, layer) for layer in parts.stems(".qweight", ".qzeros", ".scales")}

    def _take(self, parts: Parts, layer: str) -> Quantized:
        qweight, qzeros, scales = f"{layer}.qweight", f"{layer}.qzeros", f"{layer}.scales"
        inputs, words = parts.shape(qweight, ndim=2)
        groups = 1 if self._group_size == -1 else ceil_div(inputs, self._group_size)
        parts.take(qweight, ["I32"])
        parts.take(qzeros, ["I32"], (groups, words))
        parts.take(scales, FLOATS, (groups, words * 8))

        def read() -> tuple[Tensor, Tensor, Tensor]:
            return _unpack_outputs(parts.read(qweight)), _unpack_outputs(parts.read(qzeros)), parts.read(scales).T

        g_idx = partial(consecutive, inputs, self._group_size)
        return in_groups((words * 8, inputs), 4, parts.headers[scales].dtype, read, g_idx)


def _unpack_outputs(words: Tensor) -> Tensor:
    """int32 [n, out / 8] to uint8 [out, n]."""
    fields = unpack(words.T, 4).view(words.shape[1], len(words), 2, 4)  # [out / 8, n, odd, pair]
    return fields.permute(0, 3, 2, 1).reshape(-1, len(words))
