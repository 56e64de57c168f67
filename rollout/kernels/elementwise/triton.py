"""The same in Triton, each as one kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_HEADS_AT_A_TIME = 32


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
    angles = token * (2 * HALF) + half
    low, high = tl.load(x + cells, inside).to(tl.float32), tl.load(x + cells + HALF, inside).to(tl.float32)
    cosines, sines = tl.load(cos + angles, half < HALF), tl.load(sin + angles, half < HALF)
    tl.store(out + cells, low * cosines - SIGN * high * sines, inside)
    cosines, sines = tl.load(cos + angles + HALF, half < HALF), tl.load(sin + angles + HALF, half < HALF)
    tl.store(out + cells + HALF, high * cosines + SIGN * low * sines, inside)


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


@triton.jit(do_not_specialize=["count"])
def _norm_and_rotate(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    d_weight: tl.tensor,
    count: int,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Over `count` heads. With a `gradient`, `out` gets that of `x`, and `d_weight` a part from each program."""
    half = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    heads = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    cells, inside = heads.to(tl.int64) * (2 * HALF) + half, (heads < count) & (half < HALF)
    angles = heads // HEADS * (2 * HALF) + half
    cosines, sines = (
        tl.load(cos + angles, inside, 0.0).to(tl.float32),
        tl.load(sin + angles, inside, 0.0).to(tl.float32),
    )
    low, high = tl.load(x + cells, inside, 0.0).to(tl.float32), tl.load(x + cells + HALF, inside, 0.0).to(tl.float32)
    low_weight, high_weight = tl.load(weight + half, half < HALF, 0.0), tl.load(weight + HALF + half, half < HALF, 0.0)
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
    low, high = low * factor, high * factor
    if gradient is None:
        low, high = low * low_weight, high * high_weight
        tl.store(out + cells, low * cosines - high * sines, inside)
        tl.store(out + cells + HALF, high * cosines + low * sines, inside)
    else:
        first, second = tl.load(gradient + cells, inside, 0.0), tl.load(gradient + cells + HALF, inside, 0.0)
        d_low, d_high = first * cosines + second * sines, second * cosines - first * sines
        parts = d_weight + tl.program_id(0) * (2 * HALF) + half
        tl.store(parts, tl.sum(d_low * low, 0, keep_dims=True), half < HALF)
        tl.store(parts + HALF, tl.sum(d_high * high, 0, keep_dims=True), half < HALF)
        d_low, d_high = d_low * low_weight, d_high * high_weight
        along = tl.sum(d_low * low + d_high * high, 1, keep_dims=True) / (2 * HALF)
        tl.store(out + cells, factor * (d_low - low * along), inside)
        tl.store(out + cells + HALF, factor * (d_high - high * along), inside)


def _launch_norm(x: Tensor, eps: float, *others: Tensor | None) -> None:
    count, heads, dim = x.shape
    _norm_and_rotate[(triton.cdiv(count * heads, _HEADS_AT_A_TIME),)](
        x, *others, count * heads, eps, HEADS=heads, HALF=dim // 2, BLOCK_HEADS=_HEADS_AT_A_TIME, enable_fp_fusion=True
    )


def norm_and_rotate(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _launch_norm(x, eps, weight, cos, sin, None, out, None)
    return out


def norm_and_rotate_gradient(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    programs = triton.cdiv(x.shape[0] * x.shape[1], _HEADS_AT_A_TIME)
    d_x, parts = torch.empty_like(x), x.new_empty(programs, len(weight), dtype=torch.float32)
    _launch_norm(x, eps, weight, cos, sin, gradient, d_x, parts)
    return d_x, parts.sum(0).to(weight.dtype)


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
