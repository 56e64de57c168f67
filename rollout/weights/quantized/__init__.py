"""Quantised checkpoints, read as the plain weights that they stand for, or packed. Each format has a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rollout.common import checks
from rollout.weights.quantized.awq import Awq
from rollout.weights.quantized.bitsandbytes import Bitsandbytes
from rollout.weights.quantized.compressed_tensors import CompressedTensors
from rollout.weights.quantized.fp8 import Fp8
from rollout.weights.quantized.gptq import Gptq
from rollout.weights.quantized.mxfp4 import Mxfp4
from rollout.weights.quantized.reader import Reader, Settings

_READERS: dict[str, Callable[[Settings], Reader]] = {
    reader.method: reader for reader in (Awq, Bitsandbytes, CompressedTensors, Fp8, Gptq, Mxfp4)
}


def pick_reader(settings: Any) -> Reader | None:
    """From config.json's quantization_config or the contents of quantize_config.json."""
    if settings is None or not (settings := checks.mapping("quantization_config", settings)):
        return None
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # older ones name no method
        method = Bitsandbytes.method
    if str(method).lower() not in _READERS:
        found = "no quant_method" if method is None else f"quant_method={method!r:.80}"
        raise ValueError(f"quantization_config has {found}; the engine reads only {', '.join(_READERS)}")
    return _READERS[str(method).lower()](settings)
