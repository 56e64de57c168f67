"""The fused MoE in Triton. The host never learns of the routing, so all of it goes into a graph.

Each expert lists the choices that fell on it. A grouped GEMM launches as many programs as any routing could need,
and each finds its expert and its block of that list from the counts. Only the weights of chosen experts are read.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.formats import levels_of
from rollout.kernels.gemm.fused_triton import activate
from rollout.kernels.gemm.unpack_triton import unpack_tile
from rollout.kernels.launch_triton import NEVER, launch_options, masked_if, pdl_wait, shared_memory
from rollout.kernels.lora.triton import RANK, lora_block_at
from rollout.kernels.moe.reference import Clamp, Experts, Router, Routing

_TAKEN = tl.constexpr(1 - 2**31)


class GroupedGemmConfig(NamedTuple):
    block_m: int  # of one expert's tokens
    block_n: int  # for the gated GEMM, half are gates
    block_k: int
    num_stages: int
    num_warps: int


def pick_grouped_gemm_config(m: int, experts: int, itemsize: int, shared_bytes: int) -> GroupedGemmConfig:
    """From sweeps on an H100. `shared_bytes` is the shared memory of a program."""
    if itemsize == 4 or shared_bytes < 200_000:
        return GroupedGemmConfig(16 if m <= 16 * experts else 64, 64, 64, 3, 4)
    if m <= 8 * experts:
        return GroupedGemmConfig(16, 64, 128, 4, 4)
    return GroupedGemmConfig(64, 128, 64, 4, 4) if m <= 96 * experts else GroupedGemmConfig(128, 256, 64, 3, 8)


@triton.jit
def _in_best_groups(
    choice: tl.tensor,
    experts: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    ALLOWED: tl.constexpr,
) -> tl.tensor:
    """For each expert, whether its group is among the ALLOWED whose best two scores add up to the most."""
    groups = tl.arange(0, BLOCK_GROUPS)
    member = (experts[None, :] // SIZE == groups[:, None]) & (groups[:, None] < GROUPS)
    own = tl.where(member, choice[None, :], NEVER)
    best, at = tl.max(own, 1, return_indices=True)
    sums = best + tl.max(tl.where(experts[None, :] == at[:, None], NEVER, own), 1)
    ahead = (sums[None, :] > sums[:, None]) | ((sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None]))
    allowed = tl.sum(ahead.to(tl.int32), 1) < ALLOWED
    return tl.sum((member & allowed[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _select_experts(
    logits: tl.tensor,
    positions: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    bias: tl.tensor,
    correction: tl.tensor,
    expert_scales: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    ALLOWED_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
    LOGIT_SCALE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Scores are compared as integers, so that even a token of NaN gets K different experts."""
    pdl_wait(USE_PDL)
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    ks = tl.arange(0, BLOCK_TOP_K)
    values = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, NEVER)
    if LOGIT_SCALE != 1:
        values *= LOGIT_SCALE
    if bias is not None:
        values += tl.load(bias + experts, experts < EXPERTS, 0.0)
    if SIGMOID:
        weights = tl.sigmoid(values)
        choice = weights + tl.load(correction + experts, experts < EXPERTS, 0.0)
        signed = choice.to(tl.int32, bitcast=True)
        left = tl.maximum(tl.where(signed < 0, signed ^ 0x7FFFFFFF, signed), _TAKEN + 2)
        if ALLOWED_GROUPS < GROUPS:
            allowed = _in_best_groups(choice, experts, EXPERTS // GROUPS, GROUPS, BLOCK_GROUPS, ALLOWED_GROUPS)
            left = tl.where(allowed, left, _TAKEN + 1)
    else:
        weights = tl.exp(values - tl.max(values))
        total = tl.sum(weights)
        left = weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    TAKEN: tl.constexpr = _TAKEN if SIGMOID else -1
    left = tl.where(experts < EXPERTS, left, TAKEN)
    best = tl.zeros([BLOCK_TOP_K], tl.int32)
    bits = tl.zeros([BLOCK_TOP_K], tl.int32)
    for k in tl.static_range(TOP_K):
        largest = tl.max(left)
        expert = tl.min(tl.where(left == largest, experts, BLOCK))
        if SIGMOID:
            largest = tl.sum(tl.where(experts == expert, weights.to(tl.int32, bitcast=True), 0))
        best, bits = tl.where(ks == k, expert, best), tl.where(ks == k, largest, bits)
        left = tl.where(experts == expert, TAKEN, left)
    kept = bits.to(tl.float32, bitcast=True)
    if not SIGMOID:
        kept /= total
    if RENORMALIZE:
        share = tl.sum(tl.where(ks < TOP_K, kept, 0.0))
        kept /= share + 1e-20 if SIGMOID else share
    if expert_scales is not None:
        kept *= tl.load(expert_scales + best)
    if SCALE != 1:
        kept *= SCALE
    tl.store(topk_ids + token * TOP_K + ks, tl.where(tl.load(positions + token) >= 0, best, -1), ks < TOP_K)
    tl.store(topk_weights + token * TOP_K + ks, kept, ks < TOP_K)


def select_experts(routing: Routing, positions: Tensor, router: Router) -> None:
    (count, experts), k = routing.logits.shape, routing.topk_ids.shape[1]
    groups, allowed = router.groups
    assert router.sigmoid == (router.correction is not None)
    _select_experts[(count,)](
        routing.logits,
        positions,
        routing.topk_ids,
        routing.topk_weights,
        router.bias,
        router.correction,
        router.expert_scales,
        EXPERTS=experts,
        BLOCK=triton.next_power_of_2(experts),
        TOP_K=k,
        BLOCK_TOP_K=triton.next_power_of_2(k),
        RENORMALIZE=router.renormalize,
        SIGMOID=router.sigmoid,
        GROUPS=groups,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        ALLOWED_GROUPS=allowed,
        SCALE=router.scale,
        LOGIT_SCALE=router.logit_scale,
        num_warps=1,
        **launch_options(positions.device),
    )


@triton.jit(do_not_specialize=["total"])
def _sort_by_expert(
    topk_ids: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    total: int,
    stride: int,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, total, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        mine = (tl.load(topk_ids + numbers, numbers < total, -1) == expert).to(tl.int32)
        tl.store(sorted_ids + expert * stride + count + tl.cumsum(mine, 0) - 1, numbers, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _add_lora(
    y: tl.tensor,
    xs: tl.tensor,
    own: tl.tensor,
    table: tl.tensor,
    a_start: tl.tensor,
    b_rows: tl.tensor,
    like: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`own` is each token's adapter. Every tile of the output does the shrink again, which saves a kernel."""
    ranks, depth = tl.arange(0, RANK), tl.arange(0, BLOCK_K)[None, :]
    for index in range(tl.load(table).to(tl.int32)):
        lora_block, mine = lora_block_at(table, index, like), own == tl.load(table + 3 + 2 * index)
        if tl.sum(mine.to(tl.int32)) > 0:
            shrunk = tl.zeros([y.shape[0], RANK], tl.float32)
            for at in range(0, K, BLOCK_K):
                values = tl.load(xs + at, mine[:, None] & (at + depth < K), 0.0)
                a = tl.load(lora_block + a_start + ranks[:, None] * K + at + depth, at + depth < K, 0.0)
                shrunk = tl.dot(values, tl.trans(a), shrunk, input_precision="ieee")
            b = tl.load(lora_block + b_rows[:, None] + ranks[None, :])
            y = tl.dot(shrunk.to(b.dtype), tl.trans(b), y, input_precision="ieee")
    return y


@triton.jit
def _grouped_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    stride: int,
    table: tl.tensor,
    rows: tl.tensor,
    adapters: tl.tensor,
    a_start: int,
    b_start: int,
    K: tl.constexpr,
    N: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """out[choice] = x[choice // TOP_K] times its expert's weights. If GATED, those are N gates and as many ups.

    A token has CHOICES experts. TOP_K is the same, or 1 where `x` has a line for each choice.
    """
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    pdl_wait(USE_PDL)
    block = tl.program_id(0) // tl.cdiv(N, WIDTH)
    tile = tl.program_id(0) % tl.cdiv(N, WIDTH)
    experts = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    blocks = tl.cdiv(sizes, BLOCK_M)
    before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        listed = (block - tl.sum(tl.where(before, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        real = listed < tl.sum(tl.where(experts == expert, sizes, 0))
        numbers = tl.load(sorted_ids + expert * stride + listed, real, 0).to(tl.int64)
        index, depth = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
        OUTPUTS: tl.constexpr = 2 * N if GATED else N
        if TRANSPOSED:  # the last tile wraps around, which keeps its loads contiguous
            column = (tile * BLOCK_N + index) % OUTPUTS
            offs_n = expert * OUTPUTS + column
        elif GATED:  # each gate beside its up
            offs_n = expert * (2 * N) + tl.minimum(tile * WIDTH + index // 2, N - 1) + index % 2 * N
        else:
            offs_n = expert * N + tl.minimum(tile * WIDTH + index, N - 1)
        xs = x + numbers[:, None] // TOP_K * K + depth
        STEP: tl.constexpr = OUTPUTS if TRANSPOSED else 1
        if TRANSPOSED:
            ws = weights + expert.to(tl.int64) * (K * OUTPUTS) + column[:, None] + depth * OUTPUTS
        else:
            ws = weights + offs_n[:, None].to(tl.int64) * K + depth
        total = tl.zeros([BLOCK_N, BLOCK_M] if BLOCK_M < 64 else [BLOCK_M, BLOCK_N], tl.float32)
        for at in range(0, K, BLOCK_K):
            if scales is not None:
                values = tl.load(xs + at, real[:, None] & (at + depth < K), 0.0)
                lines = offs_n[:, None].to(tl.int64)
                w = unpack_tile(weights, scales, levels, lines, at, K, BLOCK_K, GROUP, KIND, values.dtype)
            elif K % BLOCK_K:
                values = tl.load(xs + at, real[:, None] & (at + depth < K), 0.0)
                w = tl.load(ws + at * STEP, at + depth < K, 0.0)
            else:
                values, w = tl.load(xs + at, real[:, None], 0.0), tl.load(ws + at * STEP)
            if BLOCK_M < 64:  # the tall tile is the left operand
                total = tl.dot(w, tl.trans(values), total, input_precision="ieee")
            else:
                total = tl.dot(values, tl.trans(w), total, input_precision="ieee")
        y = tl.trans(total) if BLOCK_M < 64 else total
        if table is not None:
            own = tl.load(adapters + tl.load(rows + numbers // CHOICES, real, 0), real, -1)
            b_rows = b_start + offs_n.to(tl.int64) * RANK
            y = _add_lora(y, xs, own, table, a_start + expert.to(tl.int64) * (RANK * K), b_rows, x, K, BLOCK_K)
        if bias is not None:
            y += tl.load(bias + offs_n)[None, :]
        if GATED:
            gate, up = tl.split(tl.reshape(y, [BLOCK_M, WIDTH, 2]))
            if LIMIT > 0:  # not tl.clamp, which would hide NaN
                gate = tl.where(gate > LIMIT, LIMIT, gate)
                up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
                y = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
            else:
                y = activate(gate, ACTIVATION) * up
        elif ACTIVATION is not None:
            y = activate(y, ACTIVATION)
        columns = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(out + numbers[:, None] * N + columns, y, real[:, None] & (columns < N))


def _launch_grouped_gemm(x: Tensor, layer: Experts, out: Tensor, routing: Routing, first: bool) -> None:
    """The `first` of an expert's two GEMMs has the activation."""
    weights, bias = (layer.gate_up, layer.gate_up_bias) if first else (layer.down, layer.down_bias)
    (experts, n, _), m = (weights.mT if layer.inputs_first else weights).shape, routing.topk_ids.numel()
    clamp = layer.clamp if first and layer.clamp else Clamp(1.0, 0.0)
    lora: tuple[Tensor | int | None, ...] = None, None, None, 0, 0
    if layer.lora_args is not None:
        lora_blocks, place, _ = layer.lora_args[not first]
        lora = lora_blocks.stack_table, lora_blocks.rows, lora_blocks.adapters, place.start, place.b_start
    # In fp32, levels that are looked up pass through shared memory, for which the largest tile has no room.
    looks_up = layer.format is not None and layer.format.kind in ("nf4", "fp4") and x.itemsize == 4
    config = pick_grouped_gemm_config(
        min(m, 96 * experts) if looks_up else m, experts, x.itemsize, shared_memory(x.device)
    )
    blocks = min(m, experts + m // config.block_m)  # each expert may leave one partly empty
    _grouped_gemm[(blocks * triton.cdiv(n, config.block_n),)](
        x,
        weights,
        layer.scales and layer.scales[not first],
        layer.format and levels_of(layer.format, x.device),
        bias,
        out,
        routing.counts,
        routing.sorted_ids,
        routing.sorted_ids.stride(0),
        *lora,
        K=x.shape[-1],
        N=out.shape[-1],
        EXPERTS=experts,
        BLOCK_EXPERTS=triton.next_power_of_2(experts),
        TOP_K=routing.topk_ids.shape[1] if first else 1,
        CHOICES=routing.topk_ids.shape[1],
        GATED=first and layer.activation != "relu2",
        ACTIVATION=layer.activation if first else None,
        ALPHA=clamp.alpha,
        LIMIT=clamp.limit,
        TRANSPOSED=layer.transposed,
        GROUP=layer.format and layer.format.group,
        KIND=layer.format and layer.format.kind,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
        **launch_options(x.device),
    )


@triton.jit
def _combine(
    outputs: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    residual: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = masked_if(tl.load(topk_ids + token * TOP_K) >= 0, columns < HIDDEN)
    total = tl.load(residual + token * HIDDEN + columns, inside).to(tl.float32)
    pdl_wait(USE_PDL)
    for k in tl.static_range(TOP_K):
        total += tl.load(topk_weights + token * TOP_K + k) * tl.load(
            outputs + (token * TOP_K + k) * HIDDEN + columns, inside
        )
    tl.store(residual + token * HIDDEN + columns, total, inside)


def fused_moe(x: Tensor, experts: Experts, routing: Routing, residual: Tensor) -> None:
    (count, k), hidden = routing.topk_ids.shape, x.shape[1]
    _sort_by_expert[(len(routing.counts),)](
        routing.topk_ids,
        routing.counts,
        routing.sorted_ids,
        count * k,
        routing.sorted_ids.stride(0),
        BLOCK=1024,
        **launch_options(x.device),
    )
    _launch_grouped_gemm(x, experts, routing.gated, routing, first=True)
    _launch_grouped_gemm(routing.gated, experts, routing.outputs, routing, first=False)
    _combine[(count, triton.cdiv(hidden, 1024))](
        routing.outputs,
        routing.topk_ids,
        routing.topk_weights,
        residual,
        HIDDEN=hidden,
        TOP_K=k,
        BLOCK=1024,
        **launch_options(x.device),
    )
