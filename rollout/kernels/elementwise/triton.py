"""The same in Triton, each as one kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token, half = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    cells, inside = (token * HEADS + heads) * (2 * HALF) + half, (heads < HEADS) & (half < HALF)
    cosines = tl.load(cos + token * (2 * HALF) + half, half < HALF).to(tl.float32)
    sines = tl.load(sin + token * (2 * HALF) + half, half < HALF).to(tl.float32) * SIGN
    low, high = tl.load(x + cells, inside), tl.load(x + cells + HALF, inside)
    tl.store(out + cells, low * cosines - high * sines, inside)
    tl.store(out + cells + HALF, high * cosines + low * sines, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    (count, heads, dim), out = x.shape, torch.empty_like(x)
    _rotate_heads[(count, triton.cdiv(heads, 16))](
        x,
        cos,
        sin,
        out,
        SIGN=sign,
        HEADS=heads,
        HALF=dim // 2,
        BLOCK_HEADS=16,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _swiglu(
    gates: tl.tensor,
    ups: tl.tensor,
    gradient: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Without a `gradient`, the result goes to `first`. With one, those of the gates and of the ups go to both."""
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < count
    gate, up = tl.load(gates + cells, inside).to(tl.float32), tl.load(ups + cells, inside)
    sigmoid = tl.sigmoid(gate)
    if gradient is None:
        tl.store(first + cells, gate * sigmoid * up, inside)
    else:
        outer = tl.load(gradient + cells, inside)
        tl.store(first + cells, sigmoid * (1 + gate * (1 - sigmoid)) * up * outer, inside)
        tl.store(second + cells, gate * sigmoid * outer, inside)


def _launch_swiglu(gate: Tensor, up: Tensor, *others: Tensor | None) -> None:
    _swiglu[(triton.cdiv(gate.numel(), _BLOCK),)](gate, up, *others, gate.numel(), BLOCK=_BLOCK, enable_fp_fusion=True)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    _launch_swiglu(gate, up, None, out, None)
    return out


def swiglu_gradient(gate: Tensor, up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    gradients = torch.empty_like(gate), torch.empty_like(up)
    _launch_swiglu(gate, up, gradient, *gradients)
    return gradients
