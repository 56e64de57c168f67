"""Which of a model's matrices the engine keeps in 8 or 4 bits, and whether it keeps its KV cache in 8."""

from __future__ import annotations

from collections.abc import Mapping

from rollout.common.options import EngineOptions
from rollout.layers.quantization import Quantization
from rollout.models.spec import ModelSpec


def choose_quantization(spec: ModelSpec, formats: Mapping[str, str], options: EngineOptions) -> Quantization:
    """`formats` are those of the weights that are about to be loaded."""
    if options.dequantize:
        formats = {}
    if options.quantization is not None:
        if spec.decoder is None:
            raise ValueError(f"quantization needs our own decoder, and {spec.class_name} runs on transformers' modules")
        if spec.decoder.moe is not None and spec.decoder.moe.clamp is not None:
            raise ValueError(f"quantization does not work with {spec.class_name}, whose experts are stored transposed")
        if other := {format for format in formats.values() if not format.startswith("fp8/")}:
            raise ValueError(f"the model is quantised already, as {min(other)}: unset quantization, or set dequantize")
    if spec.decoder is None or options.load_format == "dummy":
        formats = {}
    else:
        for live, saved in spec.decoder.checkpoint_names:
            formats = {**{name.replace(saved, live, 1): format for name, format in formats.items()}, **formats}
    return Quantization(fp8=options.quantization == "fp8", formats=formats)


def wants_fp8_cache(spec: ModelSpec, backend: str, options: EngineOptions) -> bool:
    if options.kv_cache_dtype == "auto":
        return False
    if spec.decoder is None:
        raise ValueError(f"kv_cache_dtype needs our own decoder, and {spec.class_name} runs on transformers' modules")
    if any(each.latent for each in spec.decoder.paged):
        raise ValueError(f"kv_cache_dtype does not work with {spec.class_name}, which caches a latent (MLA)")
    if backend == "flashinfer":
        raise ValueError("kv_cache_dtype does not work with FlashInfer, which has no scale for each token")
    return True
