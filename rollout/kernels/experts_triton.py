"""The Triton twin of `experts`. The host never learns of the routing, so all of it goes into a graph.

Each expert lists the choices that fell on it. A grouped product launches as many programs as any routing could need,
and each finds its expert and its block of that list from the counts. Only the weights of chosen experts are read.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.experts import Experts, Routing
from rollout.kernels.launch_triton import NEVER, await_inputs, launch_options, masked_if, shared_memory


class Tiling(NamedTuple):
    choices: int
    lines: int  # of the weights; for the gated product, half are gates
    depth: int
    stages: int
    warps: int


def tiling(choices: int, experts: int, itemsize: int, room: int) -> Tiling:
    """From sweeps on an H100. `room` is the shared memory of a program."""
    if itemsize == 4 or room < 200_000:
        return Tiling(16 if choices <= 16 * experts else 64, 64, 64, 3, 4)
    if choices <= 8 * experts:
        return Tiling(16, 64, 128, 4, 4)
    return Tiling(64, 128, 64, 4, 4) if choices <= 96 * experts else Tiling(128, 256, 64, 3, 8)


@triton.jit
def _route(
    logits: tl.tensor, positions: tl.tensor, chosen: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    token, experts, ks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    values = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, NEVER)
    weights = tl.exp(values - tl.max(values))
    total = tl.sum(weights)
    # Their bits are in the same order, and even a token of NaN then gets K different experts.
    left = tl.where(experts < EXPERTS, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    best, bits = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.int32)
    for k in tl.static_range(K):
        largest = tl.max(left)
        expert = tl.min(tl.where(left == largest, experts, BLOCK))
        best, bits = tl.where(ks == k, expert, best), tl.where(ks == k, largest, bits)
        left = tl.where(experts == expert, -1, left)
    kept = bits.to(tl.float32, bitcast=True) / total
    if RENORMALIZE:
        kept /= tl.sum(tl.where(ks < K, kept, 0.0))
    tl.store(chosen + token * K + ks, tl.where(tl.load(positions + token) >= 0, best, -1), ks < K)
    tl.store(shares + token * K + ks, kept, ks < K)


def route(routing: Routing, positions: Tensor, renormalize: bool) -> None:
    (count, experts), k = routing.logits.shape, routing.chosen.shape[1]
    _route[(count,)](
        routing.logits, positions, routing.chosen, routing.shares, EXPERTS=experts,
        BLOCK=triton.next_power_of_2(experts), K=k, BLOCK_K=triton.next_power_of_2(k), RENORMALIZE=renormalize,
        num_warps=1, **launch_options(positions.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["total"])
def _list_choices(
    chosen: tl.tensor, counts: tl.tensor, choices: tl.tensor, total: int, stride: int,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    expert, count = tl.program_id(0), 0
    for start in range(0, total, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + numbers, numbers < total, -1) == expert).to(tl.int32)
        tl.store(choices + expert * stride + count + tl.cumsum(mine, 0) - 1, numbers, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _multiply_grouped(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, counts: tl.tensor, choices: tl.tensor, stride: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    K: tl.constexpr, GATED: tl.constexpr, CHOICES: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out[choice] = x[choice // K] times its expert's weights. If GATED, those are OUTPUTS gates and as many ups."""
    WIDTH: tl.constexpr = LINES // 2 if GATED else LINES
    await_inputs(OVERLAP)
    block, tile = tl.program_id(0) // tl.cdiv(OUTPUTS, WIDTH), tl.program_id(0) % tl.cdiv(OUTPUTS, WIDTH)
    experts = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = tl.cdiv(sizes, CHOICES)
    before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        listed = (block - tl.sum(tl.where(before, blocks, 0))) * CHOICES + tl.arange(0, CHOICES)
        real = listed < tl.sum(tl.where(experts == expert, sizes, 0))
        numbers = tl.load(choices + expert * stride + listed, real, 0).to(tl.int64)
        index, depth = tl.arange(0, LINES), tl.arange(0, DEPTH)[None, :]
        if GATED:  # each gate beside its up
            lines = expert * (2 * OUTPUTS) + tl.minimum(tile * WIDTH + index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
        else:
            lines = expert * OUTPUTS + tl.minimum(tile * WIDTH + index, OUTPUTS - 1)
        xs = x + numbers[:, None] // K * INPUTS + depth
        ws = weights + lines[:, None].to(tl.int64) * INPUTS + depth
        total = tl.zeros([LINES, CHOICES] if CHOICES < 64 else [CHOICES, LINES], tl.float32)
        for at in range(0, INPUTS, DEPTH):
            if INPUTS % DEPTH:
                values = tl.load(xs + at, real[:, None] & (at + depth < INPUTS), 0.0)
                w = tl.load(ws + at, at + depth < INPUTS, 0.0)
            else:
                values, w = tl.load(xs + at, real[:, None], 0.0), tl.load(ws + at)
            if CHOICES < 64:  # the tall tile is the left operand
                total = tl.dot(w, tl.trans(values), total, input_precision="ieee")
            else:
                total = tl.dot(values, tl.trans(w), total, input_precision="ieee")
        y = tl.trans(total) if CHOICES < 64 else total
        if GATED:
            gate, up = tl.split(tl.reshape(y, [CHOICES, WIDTH, 2]))
            y = gate * tl.sigmoid(gate) * up
        columns = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + numbers[:, None] * OUTPUTS + columns, y, real[:, None] & (columns < OUTPUTS))


def _multiply(x: Tensor, weights: Tensor, out: Tensor, routing: Routing, gated: bool) -> None:
    (experts, lines, inputs), choices = weights.shape, routing.chosen.numel()
    t = tiling(choices, experts, x.itemsize, shared_memory(x.device))
    blocks = min(choices, experts + choices // t.choices)  # each expert may leave one partly empty
    _multiply_grouped[(blocks * triton.cdiv(lines, t.lines),)](
        x, weights, out, routing.counts, routing.choices, routing.choices.stride(0),
        INPUTS=inputs, OUTPUTS=out.shape[-1], EXPERTS=experts, BLOCK_EXPERTS=triton.next_power_of_2(experts),
        K=routing.chosen.shape[1] if gated else 1, GATED=gated, CHOICES=t.choices, LINES=t.lines, DEPTH=t.depth,
        num_stages=t.stages, num_warps=t.warps, **launch_options(x.device),
    )  # fmt: skip


@triton.jit
def _combine(
    outputs: tl.tensor, chosen: tl.tensor, shares: tl.tensor, residual: tl.tensor,
    HIDDEN: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = masked_if(tl.load(chosen + token * K) >= 0, columns < HIDDEN)
    total = tl.load(residual + token * HIDDEN + columns, inside).to(tl.float32)
    await_inputs(OVERLAP)
    for k in tl.static_range(K):
        total += tl.load(shares + token * K + k) * tl.load(outputs + (token * K + k) * HIDDEN + columns, inside)
    tl.store(residual + token * HIDDEN + columns, total, inside)


def mix(x: Tensor, experts: Experts, routing: Routing, residual: Tensor) -> None:
    (count, k), hidden = routing.chosen.shape, x.shape[1]
    _list_choices[(len(routing.counts),)](
        routing.chosen, routing.counts, routing.choices, count * k, routing.choices.stride(0), BLOCK=1024,
        **launch_options(x.device),
    )  # fmt: skip
    _multiply(x, experts.gate_up, routing.gated, routing, gated=True)
    _multiply(routing.gated, experts.down, routing.outputs, routing, gated=False)
    _combine[(count, triton.cdiv(hidden, 1024))](
        routing.outputs,
        routing.chosen,
        routing.shares,
        residual,
        HIDDEN=hidden,
        K=k,
        BLOCK=1024,
        **launch_options(x.device),
    )
