"""The arguments of the layers' kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rollout.kernels import torch_gemm
from rollout.kernels.lora.reference import LoRAArgs
from rollout.kernels.tables import StepTokens

M_PADDING = 128  # a GEMM may read its input's buffer up to a multiple of this many rows


Gemm = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor, bool], None]


class Linear(NamedTuple):
    weight: Tensor  # [out, in], or as its linear method stores that
    bias: Tensor | None
    lora_args: LoRAArgs | None = None
    scales: Tensor | None = None
    gemm: Gemm = torch_gemm.gemm  # its linear method's, for where no epilogue is fused


class RMSNorm(NamedTuple):
    weight: Tensor
    eps: float
    offset: int = 0  # added to the weight: 1 where that is stored centred on zero


class Normed(NamedTuple):
    """The input of a projection. If `parts` is not 0, the norm is unfinished, and the projection finishes it."""

    values: Tensor  # [T, hidden]
    parts: int = 0  # sums in `Scratch.squares`
    eps: float = 0.0


class RopeArgs(NamedTuple):
    """What turns a layer's queries, keys and values into the inputs of its attention."""

    tokens: StepTokens
    rope: Tensor  # fp32 [context, rotated], cosines then sines. The rest of a head is not rotated
    norms: tuple[RMSNorm, RMSNorm] | None  # of each query and key head
    cache: Tensor  # the layer's [pages, 2, kv_heads, page_size, dim]
    # With an output gate, where the projection goes: [T, 2 * heads + 2 * kv_heads, dim], each query before its gate.
    gated: Tensor | None = None
    interleaved: bool = False  # neighbours are rotated as a pair, not the two halves


class Scratch(NamedTuple):
    normed: Tensor  # [T, hidden]
    gate_up: Tensor  # [T, 2 * intermediate]
    # For the fused GEMMs, in the sizes that `scratch_size` gives.
    squares: Tensor  # fp32
    partial: Tensor  # fp32
    arrivals: Tensor  # int32; zero between kernels
    aligned: bool  # the rows of every GEMM's input are a multiple of 16 bytes
    batch_invariant: bool = False  # as in `Kernels`
    fused: bool = True  # as in `LinearMethod`
    gelu: bool = False  # its tanh approximation gates the MLP, in place of SiLU
