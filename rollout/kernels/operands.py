"""The arguments of the layers' kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from rollout.kernels import torch_gemm
from rollout.kernels.formats import QuantFormat
from rollout.kernels.fp8.reference import Rows
from rollout.kernels.lora.reference import LoRAArgs
from rollout.kernels.tables import StepTokens

M_PADDING = 128  # a GEMM may read its input's buffer up to a multiple of this many rows
SLOW_ROTATION = 2.5e-4  # radians for each position: one in 4,000 tokens


# "gelu" is its tanh approximation. An MLP with "relu2", the square of ReLU, has no gate.
Activation = Literal["silu", "gelu", "relu2"]
Gemm = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor, bool], None]


class Linear(NamedTuple):
    weight: Tensor  # [out, in], or as its linear method stores that
    bias: Tensor | None
    lora_args: LoRAArgs | None = None
    scales: Tensor | None = None
    gemm: Gemm = torch_gemm.gemm  # its linear method's, for where no epilogue is fused
    format: QuantFormat | None = None


class RMSNorm(NamedTuple):
    weight: Tensor
    eps: float
    offset: int = 0  # added to the weight: 1 where that is stored centred on zero


class Normed(NamedTuple):
    """The input of a projection. If `parts` is not 0, the norm is unfinished, and the projection finishes it."""

    values: Tensor  # [T, hidden]
    parts: int = 0  # sums in `Scratch.squares`
    eps: float = 0.0
    rounded: bool = False  # they are in `Scratch.fp8_inputs` too, until the next projection has taken them


class RopeArgs(NamedTuple):
    """What turns a layer's queries, keys and values into the inputs of its attention."""

    tokens: StepTokens
    rope: Tensor  # fp32 [context, rotated], cosines then sines. The rest of a head is not rotated
    norms: tuple[RMSNorm, RMSNorm] | None  # of each query and key head
    cache: Tensor  # the layer's [pages, 2, kv_heads, page_size, dim]
    # Where the projection goes if it is not q, k and v: [T, its heads, dim]. It may have each query before its output
    # gate, and then k and v; or q, and keys that are the values too; or q alone, to read another layer's cache.
    projected: Tensor | None = None
    interleaved: bool = False  # neighbours are rotated as a pair, not the two halves
    value_norm: bool = False  # each value head is normed too, with no weight
    cache_scales: Tensor | None = None  # fp32 [pages, 2, kv_heads, page_size, 1], if the cache is in FP8
    # [kv_heads * dim]. Where RoPE hardly turns it, it is nearly the same in every key, and is left out of an FP8 cache.
    # Attention cannot tell, and the bias of Qwen's keys is so large that rounding it would drown the rest.
    key_bias: Tensor | None = None

    def layout(self, qkv: Tensor) -> Literal["qkv", "gated", "qk", "q"]:
        """Of the projection that gives `qkv` [T, heads + 2 * kv_heads, dim]."""
        missing = 0 if self.projected is None else qkv.shape[1] - self.projected.shape[1]
        return "gated" if missing < 0 else "qkv" if not missing else "qk" if missing == self.cache.shape[2] else "q"


class Scratch(NamedTuple):
    normed: Tensor  # [T, hidden]
    gate_up: Tensor  # [T, 2 * intermediate]
    # For the fused GEMMs, in the sizes that `scratch_size` gives.
    squares: Tensor  # fp32
    partial: Tensor  # fp32
    arrivals: Tensor  # int32; zero between kernels
    aligned: bool  # the rows of every GEMM's input are a multiple of 16 bytes
    batch_invariant: bool = False  # as in `Kernels`
    quantized: bool = False  # some of the model's matrices are
    activation: Activation = "silu"
    head_halves: Tensor | None = None  # bf16 [2, tokens, hidden], for the fp32 head of a model in bf16
    fp8_inputs: Rows | None = None  # room for any GEMM's input, if those may be rounded to FP8
    dequantized: Tensor | None = None  # flat; room for the values of at least 64 rows of any quantised matrix
