"""The 4-bit weights of bitsandbytes, as QLoRA's base has them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from weight_sync.sources.survey import fingerprints


@dataclass(frozen=True, eq=False)
class Packed:
    """It is sent as its exact values, from which an engine gets the same codes back."""

    parameter: Tensor  # bitsandbytes' Params4bit
    state: Any  # and its QuantState

    dtype = torch.float32
    requires_grad = False

    @property
    def codes(self) -> Tensor:
        return self.parameter.data

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.state.shape)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def format(self) -> str:
        """As in a manifest."""
        return f"{self.state.quant_type}/{self.state.blocksize}"

    def scales(self) -> Tensor:
        """fp32 [blocks], with double quantisation undone."""
        from bitsandbytes.functional import dequantize_blockwise

        state = self.state
        absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        return torch.as_tensor(absmax).float()

    def dequantize(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        state = copy.copy(self.state)
        state.dtype = self.dtype
        return torch.as_tensor(dequantize_4bit(self.codes, state)).view(self.shape)


def scale_fingerprints(matrices: Mapping[str, Packed]) -> dict[str, float]:
    states = {name: each.state for name, each in matrices.items()}
    outer = fingerprints({name: state.absmax for name, state in states.items()})
    inner = fingerprints({name: each.state2.absmax + each.offset for name, each in states.items() if each.nested})
    return {name: value + inner.get(name, 0) for name, value in outer.items()}


def read_packed(weight: Any, name: str) -> Packed:
    if weight.quant_state is None or weight.is_meta:
        raise ValueError(f"{name} has not been quantised yet: move the model to its device first")
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        # Its own way back loses the scales' order, or rounds them again.
        raise ValueError(
            f"bitsandbytes has repacked {name} for this CPU, in a forward pass in eval mode: load the model again, "
            "and set support_avx512bf16_for_cpu = False on its 4-bit layers"
        )
    return Packed(weight, weight.quant_state)


def is_packed(tensor: object) -> bool:
    return type(tensor).__name__ == "Params4bit"


def check_quantizer(model: nn.Module) -> None:
    settings = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if getattr(model, "is_quantized", False) and not getattr(settings, "load_in_4bit", False):
        raise ValueError(f"{type(model).__name__} is quantised, and of live models only bitsandbytes' 4 bits are read")
