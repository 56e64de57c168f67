"""GEMMs whose epilogue does RMSNorm, SwiGLU, RoPE, LoRA's expand or the residual add.

When a GEMM is short, the time between kernels matters as much as the kernels. RMSNorm needs a token's whole hidden
state, which no program has. So the GEMM that updates the residual leaves it scaled by the norm's weight, beside each
program's sum of squares, and the next GEMM applies the one factor that is missing. Those sums depend on the tiles, so
in batch-invariant mode RMSNorm and RoPE have their own kernels, and every GEMM is made here.

With split-K, the last program of a tile adds up. That is slow for large tiles, so an unquantised GEMM with a long K
may instead leave its partial sums to `add_branch`, which has whole tokens and makes the whole norm.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.formats import levels_of
from rollout.kernels.gemm import configs
from rollout.kernels.gemm.configs import GemmConfig
from rollout.kernels.gemm.mainloop_triton import gemm_tile, gemm_tile_tma, operands, prefetch_next_weight
from rollout.kernels.launch_triton import (
    fast_sigmoid,
    launch_options,
    leave_room,
    num_sms,
    pdl_trigger,
    pdl_wait,
    shared_memory,
)
from rollout.kernels.lora.triton import expand_tile, lora_shrink
from rollout.kernels.operands import Linear, Normed, RMSNorm, RopeArgs, Scratch

MAX_M = tl.constexpr(1024)
# BRANCH is PLAIN for a narrow output, which may use split-K. PARTIAL stores the sum of each K split, in fp32.
# RESIDUAL is RESIDUAL_NORM without the norm.
PLAIN, SWIGLU, ROPE, BRANCH, PARTIAL, RESIDUAL_NORM, RESIDUAL = map(tl.constexpr, range(7))
PRESCALE = tl.constexpr(2.0**-4)  # keeps a hidden state that is scaled but not yet normed within float16


def fits(scratch: Scratch) -> bool:
    """The same answer for all GEMMs of a step, because each finishes the norm of the one before."""
    m, hidden = scratch.normed.shape
    if scratch.batch_invariant or not is_tuned_for(scratch.normed) or m > MAX_M.value:
        return scratch.batch_invariant
    if scratch.fp8_inputs is not None:
        return m <= configs.UNROUNDED_M
    if scratch.quantized:
        return m <= (configs.UNPACKING_M if scratch.aligned else configs.SMALL_M)
    # cuBLAS multiplies faster, which outweighs the fusion once there is enough arithmetic.
    short = m <= 64 or triton.cdiv(m, 64) * 64 * hidden**2 <= 1 << 30
    return m <= configs.SMALL_M or (short and scratch.aligned)


def is_tuned_for(x: Tensor) -> bool:
    return x.itemsize == 2 and shared_memory(x.device) >= 200_000


def scratch_size(hidden: int) -> tuple[int, int, int]:
    """Elements for `Scratch.squares`, `.partial` and `.arrivals`."""
    return triton.next_power_of_2(triton.cdiv(hidden, 16)) * MAX_M.value, configs.SPLIT_CELLS, configs.SPLIT_TILES


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        return x * fast_sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    else:
        return x * fast_sigmoid(x)


@triton.jit
def _angles(rope: tl.tensor, position: tl.tensor, pairs: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    cosines = rope + tl.maximum(position, 0)[:, None] * (2 * HALF) + pairs[None, :]
    return tl.load(cosines), tl.load(cosines + HALF)


@triton.jit
def reduce_split_k(
    y: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    real: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this program is the last of those that share a tile, and if so their sum."""
    partials = (
        partial
        + (tl.program_id(0) * SPLIT_K * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]) * BLOCK_N
        + tl.arange(0, BLOCK_N)
    )
    tl.store(partials + tl.program_id(1) * (BLOCK_M * BLOCK_N), y, real)
    tl.debug_barrier()
    last = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == SPLIT_K - 1
    if last:
        y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for index in tl.static_range(SPLIT_K):  # in a fixed order, whoever came last
            y += tl.load(partials + index * (BLOCK_M * BLOCK_N), real, 0.0, cache_modifier=".cg")
        tl.store(arrivals + tl.program_id(0), 0)
    return last, y


@triton.jit(do_not_specialize=["m", "early", "late"])
def _fused_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    k: int,
    squares: tl.tensor,
    eps: float,
    partial: tl.tensor,
    arrivals: tl.tensor,
    next_weight: tl.tensor,
    early: int,
    late: int,
    norm: tl.tensor,
    normed: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    shrunk: tl.tensor,
    b_start: int,
    part_1_start: int,
    part_2_start: int,
    part_3_start: int,
    stride: int,
    LORA_PARTS: tl.constexpr,
    LORA_SPLITS: tl.constexpr,
    GROUP: tl.constexpr,
    KIND: tl.constexpr,
    EPILOGUE: tl.constexpr,
    NORM_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARP_SPLIT_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    MANY_M_TILES: tl.constexpr,
    LATE_TRIGGER: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Rows of the weight that are HALF apart come in pairs: a gate and its up, or the two halves of a head.

    `squares` is [M, BLOCK_PARTS]. The GEMM that finishes a norm reads PARTS of each token's.
    """
    blocks = tl.cdiv(m, BLOCK_M) if MANY_M_TILES else 1
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    tokens, index = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    if HALF:
        columns = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        pairs = tl.minimum(tile * (BLOCK_N // 2) + index // 2, n // 2 - 1)
        offs_n = (pairs // HALF * 2 + index % 2) * HALF + pairs % HALF
    else:
        columns = tile * BLOCK_N + index
        offs_n = tl.minimum(columns, n - 1)
    real, width = tokens[:, None] < m, n // 2 if HALF else n
    offs_out, live = tokens[:, None] * width + columns[None, :], real & (columns[None, :] < width)
    span = tl.cdiv(tl.cdiv(k, BLOCK_K), tl.num_programs(1) if EPILOGUE == PARTIAL else SPLIT_K) * BLOCK_K
    start = tl.program_id(1) * span
    end = tl.minimum(start + span, k)
    if bias is not None:
        shift = tl.load(bias + offs_n).to(tl.float32)
        if EPILOGUE == PARTIAL:
            shift = tl.where(tl.program_id(1) == 0, shift, 0.0)
    if EPILOGUE == ROPE:
        position = tl.load(positions + tokens, tokens < m, 0)
        slot = tl.load(slots + tokens[:, None], real, -1)
        if BLOCK_M * BLOCK_N <= 4096:  # larger ones have no registers to spare
            cos, sin = _angles(rope, position, columns % HALF, HALF)
    if EPILOGUE == RESIDUAL_NORM:
        scale = tl.load(norm + offs_n).to(tl.float32) * PRESCALE
        if NORM_OFFSET:
            scale += NORM_OFFSET * PRESCALE
    if EPILOGUE >= PARTIAL:
        prefetch_next_weight(next_weight, 0, early, USE_PDL)

    # With adapters, the kernel before this one is `lora_shrink`, whose result is needed only at the end.
    if table is None:
        pdl_wait(USE_PDL, not LATE_TRIGGER)
    if EPILOGUE >= RESIDUAL_NORM:
        residual = tl.load(out + offs_out, live, 0.0)
    if PARTS:
        part = tl.arange(0, BLOCK_PARTS)[None, :]
        sums = tl.load(squares + tokens[:, None] * BLOCK_PARTS + part, real & (part < PARTS), 0.0)
    if USE_TMA:
        y = gemm_tile_tma(x, weight, block, tile, start, end, BLOCK_M, BLOCK_N, BLOCK_K, HALF, RUN)
    else:
        x += block * BLOCK_M * k
        left = m - block * BLOCK_M
        y = gemm_tile(
            x, weight, scales, levels, offs_n, start, end, left, k, BLOCK_M, BLOCK_N, BLOCK_K, WARP_SPLIT_K, GROUP, KIND
        )
    # Memory would now stand idle until the next GEMM has its inputs.
    prefetch_next_weight(next_weight, early, late, USE_PDL)
    if LATE_TRIGGER and table is None:
        pdl_trigger(USE_PDL)
    if table is not None:
        pdl_wait(USE_PDL)
        if tl.program_id(1) == 0:
            y = expand_tile(
                y,
                tokens,
                offs_n,
                m,
                table,
                shrunk,
                b_start,
                part_1_start,
                part_2_start,
                part_3_start,
                stride,
                LORA_PARTS,
                LORA_SPLITS,
            )

    last = True
    if SPLIT_K > 1:
        last, y = reduce_split_k(y, partial, arrivals, real, BLOCK_M, BLOCK_N, SPLIT_K)
    if last:
        if PARTS:
            y *= (tl.rsqrt(tl.sum(sums, 1) * (1 / k) + eps) * (1 / PRESCALE))[:, None]
        if bias is not None:
            y += shift[None, :]
        if EPILOGUE == SWIGLU:
            gate, up = tl.split(tl.reshape(y, [BLOCK_M, BLOCK_N // 2, 2]))
            tl.store(out + offs_out, activate(gate, ACTIVATION) * up, live)
        elif EPILOGUE == ROPE:
            if BLOCK_M * BLOCK_N > 4096:
                cos, sin = _angles(rope, position, columns % HALF, HALF)
            a, b = tl.split(tl.reshape(y, [BLOCK_M, BLOCK_N // 2, 2]))
            head, offset = columns[None, :] // HALF, columns[None, :] % HALF
            stored = head - (n // (2 * HALF) - 2 * KV_HEADS)  # keys and then values; negative for queries
            low = tl.where(stored < KV_HEADS, a * cos - b * sin, a)
            high = tl.where(stored < KV_HEADS, b * cos + a * sin, b)
            query = out + tokens[:, None] * n + head * (2 * HALF) + offset
            tl.store(query, low, live & (stored < 0))
            tl.store(query + HALF, high, live & (stored < 0))
            page = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE
            cell, keep = page + (stored * PAGE + slot % PAGE) * (2 * HALF) + offset, live & (stored >= 0) & (slot >= 0)
            tl.store(cell, low, keep)
            tl.store(cell + HALF, high, keep)
        elif EPILOGUE == RESIDUAL_NORM:
            y = tl.where(live, y + residual, 0.0)
            tl.store(out + offs_out, y, live)
            tl.store(normed + offs_out, y * scale[None, :], live)
            tl.store(squares + tokens * BLOCK_PARTS + tile, tl.sum(y * y, 1), tokens < m)
        elif EPILOGUE == PARTIAL:
            tl.store(partial + tl.program_id(1) * m * n + offs_out, y, live)
        elif EPILOGUE == RESIDUAL:
            tl.store(out + offs_out, y + residual, live)
        else:
            tl.store(out + offs_out, y, live)


def _prefetched(epilogue: tl.constexpr, m: int, weight: Tensor, next_weight: Tensor) -> tuple[int, int]:
    """The bytes of the next weights to fetch before this GEMM has its inputs, and those to fetch at its end."""
    # The attention of one or two tokens leaves memory idle for long enough to fetch a small GEMM whole. Memory
    # would then be idle through that GEMM too.
    long_gap = 8 << 20 if m <= 2 else 0
    early = weight.nbytes // 2 if epilogue.value >= PARTIAL.value and weight.nbytes <= long_gap else 0
    early = min(early, next_weight.nbytes) // 128 * 128
    late = max(4 << 20, long_gap if epilogue is PLAIN or epilogue is ROPE else 0)
    return early, min(late, next_weight.nbytes - early)


def _pick_config(epilogue: tl.constexpr, x: Tensor, layer: Linear, scratch: Scratch) -> GemmConfig:
    (m, k), n, sms = x.shape, len(layer.weight), num_sms(x.device)
    if scratch.batch_invariant:
        use_tma = is_tuned_for(x) and scratch.aligned and layer.format is None
        return configs.pick_batch_invariant_config(m, n, k, sms, use_tma)
    if layer.format is not None:
        return configs.pick_unpacking_config(m, n, layer.format.codes_per_byte, sms)
    if epilogue is SWIGLU:
        return configs.pick_gated_config(m, n, k, sms)
    return configs.pick_gemm_config(m, n, k, sms, allow_split_k=epilogue is not PLAIN and epilogue is not ROPE)


def _launch(
    epilogue: tl.constexpr,
    x: Normed,
    layer: Linear,
    out: Tensor,
    scratch: Scratch,
    next_weight: Tensor,
    norm: RMSNorm | None = None,
    rope_args: RopeArgs | None = None,
    config: GemmConfig | None = None,
) -> int:
    """Returns the number of tiles along N."""
    m, n, k = len(out), len(layer.weight), x.values.shape[1]
    half = n // 2 if epilogue is SWIGLU else 0
    format, config = layer.format, config or _pick_config(epilogue, x.values, layer, scratch)
    tiles = int(triton.cdiv(n, config.block_n))
    rope_tensors: tuple[Tensor | None, ...] = (None,) * 4
    kv_heads = page_size = page_stride = 0
    if rope_args is not None:
        rope_tensors = rope_args.tokens.positions, rope_args.tokens.slots, rope_args.rope, rope_args.cache
        (kv_heads, page_size, dim), page_stride = rope_args.cache.shape[2:], rope_args.cache.stride(0)
        half = dim // 2
    run = config.block_n // 2 if rope_args is None else math.gcd(config.block_n // 2, half)
    adapters = lora_shrink(x.values, layer.lora_args, scratch.batch_invariant)
    kernel = _fused_gemm[config.grid(m, n)](
        *operands(x.values, layer.weight, config, half, run),
        layer.scales,
        format and levels_of(format, out.device),
        layer.bias,
        out,
        m,
        n,
        k,
        scratch.squares,
        x.eps,
        scratch.partial,
        scratch.arrivals,
        next_weight,
        *_prefetched(epilogue, m, layer.weight, next_weight),
        norm and norm.weight,
        scratch.normed,
        *rope_tensors,
        **adapters,
        GROUP=format and format.group,
        KIND=format and format.kind,
        EPILOGUE=epilogue,
        NORM_OFFSET=0 if norm is None else norm.offset,
        ACTIVATION=scratch.activation if epilogue is SWIGLU else None,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        WARP_SPLIT_K=config.warp_split_k,
        SPLIT_K=1 if epilogue is PARTIAL else config.split_k,
        USE_TMA=config.use_tma,
        MANY_M_TILES=config.block_m > configs.SMALL_M,
        LATE_TRIGGER=config.late_trigger,
        PARTS=x.parts,
        BLOCK_PARTS=triton.next_power_of_2(tiles if epilogue is RESIDUAL_NORM else x.parts),
        HALF=half,
        RUN=run,
        KV_HEADS=kv_heads,
        PAGE=page_size,
        PAGE_STRIDE=page_stride,
        num_stages=config.num_stages,
        num_warps=config.num_warps,
        **launch_options(out.device, fp_fusion=not scratch.batch_invariant),
    )
    leave_room(kernel)
    return tiles


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    _launch(PLAIN, x, layer, out, scratch, next_weight)


def project_branch(x: Tensor, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    _launch(BRANCH, Normed(x), layer, out, scratch, next_weight)


def can_fuse_rope(rope_args: RopeArgs) -> bool:
    """A head's norm needs the whole head, which is spread over several programs. So does its scale in FP8."""
    if rope_args.cache_scales is not None:
        return False
    dim = rope_args.cache.shape[-1]
    plain = rope_args.norms is None and rope_args.projected is None and rope_args.rope.shape[1] == dim
    return plain and not rope_args.interleaved and dim >= 16 and dim == triton.next_power_of_2(dim)


def project_rope(
    x: Normed, layer: Linear, out: Tensor, rope_args: RopeArgs, scratch: Scratch, next_weight: Tensor
) -> None:
    _launch(ROPE, x, layer, out, scratch, next_weight, rope_args=rope_args)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    _launch(SWIGLU, x, layer, out, scratch, next_weight)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, next_weight: Tensor) -> None:
    _launch(RESIDUAL, Normed(x), layer, residual, scratch, next_weight)


def partial_sums(x: Tensor, layer: Linear, scratch: Scratch, next_weight: Tensor) -> Tensor | None:
    """The projection as fp32 [K splits, M, N]. None, and nothing is launched, where it is faster in one piece."""
    (m, k), n = x.shape, len(layer.weight)
    config = None if layer.format is not None else configs.pick_partial_config(m, n, k, num_sms(x.device))
    if config is None:
        return None
    _launch(PARTIAL, Normed(x), layer, scratch.normed, scratch, next_weight, config=config)
    return scratch.partial[: config.split_k * m * n].view(-1, m, n)


def add_and_norm(
    x: Tensor, layer: Linear, residual: Tensor, norm: RMSNorm, scratch: Scratch, next_weight: Tensor
) -> Normed:
    return Normed(
        scratch.normed, _launch(RESIDUAL_NORM, Normed(x), layer, residual, scratch, next_weight, norm), norm.eps
    )
