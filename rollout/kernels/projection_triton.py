"""Matrix products with the norm, the activation, the rotation and the residual fused in.

When a product is short, the time between kernels matters as much as the kernels. A norm needs a whole line, which no
program has. So the product that updates the residual leaves it scaled by the norm's weight, beside each program's sum
of squares, and the next product applies the one factor that is missing. Those sums depend on the tiles, so where the
order is fixed, norms and rotations have their own kernels, and every product is made here.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import product_triton as product
from rollout.kernels.launch_triton import await_inputs, launch_options, processors, shared_memory
from rollout.kernels.layers import Linear, Norm, Normed, Rotation, Scratch
from rollout.kernels.lora_triton import lower, raised
from rollout.kernels.product_triton import PIECE, fetch_ahead, multiply, multiply_boxes

MAX_TOKENS = tl.constexpr(1024)
PLAIN, GATED, ROTATED, ADDED, SUMMED = map(tl.constexpr, range(5))  # the last is ADDED without the norm
SHRINK = tl.constexpr(2.0**-4)  # keeps a line that is scaled but not yet normed within float16


def fits(scratch: Scratch) -> bool:
    """The same answer for all products of a step, because each finishes the norm of the one before."""
    count, hidden = scratch.normed.shape
    if scratch.fixed or not _is_tuned_for(scratch.normed) or count > MAX_TOKENS.value:
        return scratch.fixed
    # cuBLAS multiplies faster, which outweighs the fusion once there is enough arithmetic.
    short = count <= 64 or triton.cdiv(count, 64) * 64 * hidden**2 <= 1 << 30
    return count <= product.FEW_TOKENS or (short and scratch.aligned)


def _is_tuned_for(x: Tensor) -> bool:
    return x.itemsize == 2 and shared_memory(x.device) >= 200_000


def scratch_size(hidden: int) -> tuple[int, int, int]:
    """Cells for `Scratch.squares`, `.partial` and `.arrivals`."""
    tiles = max(triton.cdiv(hidden, 64), 64)  # that are split: those of a few tokens, or a quarter of the processors
    return triton.cdiv(hidden, 16) * MAX_TOKENS.value, tiles * 4 * 64 * 64, tiles


@triton.jit
def _angles(rope: tl.tensor, position: tl.tensor, pairs: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    cosines = rope + tl.maximum(position, 0)[:, None] * (2 * HALF) + pairs[None, :]
    return tl.load(cosines), tl.load(cosines + HALF)


@triton.jit
def _gather(
    y: tl.tensor, partial: tl.tensor, arrivals: tl.tensor, real: tl.tensor,
    TOKENS: tl.constexpr, LINES: tl.constexpr, SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Whether this program is the last of those that share a tile, and if so their sum."""
    shares = partial + (tl.program_id(0) * SPLIT * TOKENS + tl.arange(0, TOKENS)[:, None]) * LINES + tl.arange(0, LINES)
    tl.store(shares + tl.program_id(1) * (TOKENS * LINES), y, real)
    tl.debug_barrier()
    last = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == SPLIT - 1
    if last:
        y = tl.zeros([TOKENS, LINES], tl.float32)
        for share in tl.static_range(SPLIT):  # in a fixed order, whoever came last
            y += tl.load(shares + share * (TOKENS * LINES), real, 0.0, cache_modifier=".cg")
        tl.store(arrivals + tl.program_id(0), 0)
    return last, y


@triton.jit(do_not_specialize=["count", "parts", "early", "pieces"])
def _project(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int, outputs: int, inputs: int,
    squares: tl.tensor, parts: int, eps: float, partial: tl.tensor, arrivals: tl.tensor,
    ahead: tl.tensor, early: int, pieces: int,
    norm: tl.tensor, normed: tl.tensor, positions: tl.tensor, slots: tl.tensor, rope: tl.tensor, cache: tl.tensor,
    table: tl.tensor, lowered: tl.tensor, middle: int, second: int, third: int, stride: int,
    LOW_PARTS: tl.constexpr, SHARES: tl.constexpr,
    KIND: tl.constexpr, TOKENS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr, WARP_SPLIT: tl.constexpr,
    SPLIT: tl.constexpr, BOXES: tl.constexpr, BLOCKS: tl.constexpr, PARTS: tl.constexpr,
    HALF: tl.constexpr, RUN: tl.constexpr,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Lines that are HALF apart are taken in pairs: a gate and its partner, or the two halves of a head."""
    blocks = tl.cdiv(count, TOKENS) if BLOCKS else 1
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    tokens, index = block * TOKENS + tl.arange(0, TOKENS), tl.arange(0, LINES)
    if HALF:
        columns = tile * (LINES // 2) + tl.arange(0, LINES // 2)
        pairs = tl.minimum(tile * (LINES // 2) + index // 2, outputs // 2 - 1)
        lines = (pairs // HALF * 2 + index % 2) * HALF + pairs % HALF
    else:
        columns = tile * LINES + index
        lines = tl.minimum(columns, outputs - 1)
    real, width = tokens[:, None] < count, outputs // 2 if HALF else outputs
    cells, live = tokens[:, None] * width + columns[None, :], real & (columns[None, :] < width)
    span = tl.cdiv(tl.cdiv(inputs, DEPTH), SPLIT) * DEPTH
    start = tl.program_id(1) * span
    end = tl.minimum(start + span, inputs)
    if bias is not None:
        shift = tl.load(bias + lines).to(tl.float32)
    if KIND == ROTATED:
        position, slot = tl.load(positions + tokens, tokens < count, 0), tl.load(slots + tokens[:, None], real, -1)
        if TOKENS * LINES <= 4096:  # larger ones have no registers to spare
            cos, sin = _angles(rope, position, columns % HALF, HALF)
    if KIND == ADDED:
        scale = tl.load(norm + lines).to(tl.float32) * SHRINK
    if KIND >= ADDED:
        fetch_ahead(ahead, 0, early, OVERLAP)

    if table is None:  # with adapters, the kernel before this one is `lower`, whose result is needed only at the end
        await_inputs(OVERLAP)
    if KIND >= ADDED:
        residual = tl.load(out + cells, live, 0.0)
    else:
        part = tl.arange(0, PARTS)[:, None]
        sums = tl.load(squares + part * MAX_TOKENS + tokens[None, :], (part < parts) & (tokens[None, :] < count), 0.0)
    if BOXES:
        y = multiply_boxes(x, weight, block, tile, start, end, TOKENS, LINES, DEPTH, HALF, RUN)
    else:
        x += block * TOKENS * inputs
        y = multiply(x, weight, lines, start, end, count - block * TOKENS, inputs, TOKENS, LINES, DEPTH, WARP_SPLIT)
    fetch_ahead(ahead, early, pieces, OVERLAP)  # memory would now stand idle until the next product has its inputs
    if table is not None:
        await_inputs(OVERLAP)
        if tl.program_id(1) == 0:
            y = raised(y, tokens, lines, count, table, lowered, middle, second, third, stride, LOW_PARTS, SHARES)

    last = True
    if SPLIT > 1:
        last, y = _gather(y, partial, arrivals, real, TOKENS, LINES, SPLIT)
    if last:
        if KIND < ADDED:
            y *= tl.where(parts > 0, tl.rsqrt(tl.sum(sums, 0) / inputs + eps) / SHRINK, 1.0)[:, None]
        if bias is not None:
            y += shift[None, :]
        if KIND == GATED:
            gate, up = tl.split(tl.reshape(y, [TOKENS, LINES // 2, 2]))
            tl.store(out + cells, gate * tl.sigmoid(gate) * up, live)
        elif KIND == ROTATED:
            if TOKENS * LINES > 4096:
                cos, sin = _angles(rope, position, columns % HALF, HALF)
            a, b = tl.split(tl.reshape(y, [TOKENS, LINES // 2, 2]))
            head, offset = columns[None, :] // HALF, columns[None, :] % HALF
            stored = head - (outputs // (2 * HALF) - 2 * KV_HEADS)  # keys and then values; negative for queries
            low = tl.where(stored < KV_HEADS, a * cos - b * sin, a)
            high = tl.where(stored < KV_HEADS, b * cos + a * sin, b)
            query = out + tokens[:, None] * outputs + head * (2 * HALF) + offset
            tl.store(query, low, live & (stored < 0))
            tl.store(query + HALF, high, live & (stored < 0))
            page = cache + (slot // PAGE).to(tl.int64) * PAGE_STRIDE
            cell, keep = page + (stored * PAGE + slot % PAGE) * (2 * HALF) + offset, live & (stored >= 0) & (slot >= 0)
            tl.store(cell, low, keep)
            tl.store(cell + HALF, high, keep)
        elif KIND == ADDED:
            y = tl.where(live, y + residual, 0.0)
            tl.store(out + cells, y, live)
            tl.store(normed + cells, y * scale[None, :], live)
            tl.store(squares + tile * MAX_TOKENS + tokens, tl.sum(y * y, 1), tokens < count)
        elif KIND == SUMMED:
            tl.store(out + cells, y + residual, live)
        else:
            tl.store(out + cells, y, live)


def _pieces(kind: tl.constexpr, count: int, weight: Tensor, ahead: Tensor) -> tuple[int, int]:
    """How much of the next weights to fetch before this product has its inputs, and how much in all."""
    # The attention of one or two tokens leaves memory idle for long enough to fetch a small product whole. Memory
    # would then be idle through that product too.
    long_gap = 8 << 20 if count <= 2 else 0
    early = weight.nbytes // 2 if kind.value >= ADDED.value and weight.nbytes <= long_gap else 0
    late = max(4 << 20, long_gap if kind is PLAIN or kind is ROTATED else 0)
    return min(ahead.nbytes, early) // PIECE.value, min(ahead.nbytes, early + late) // PIECE.value


def _launch(
    kind: tl.constexpr, x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor,
    norm: Norm | None = None, rotation: Rotation | None = None,
) -> int:  # fmt: skip
    """Returns the number of tiles across the lines."""
    count, (outputs, inputs) = len(out), layer.weight.shape
    half = outputs // 2 if kind is GATED else 0
    if scratch.fixed:
        t = product.fixed_tiling(count, outputs, processors(out.device), _is_tuned_for(x.values) and scratch.aligned)
    elif kind is GATED:
        t = product.gated_tiling(count, outputs, processors(out.device))
    else:
        t = product.tiling(count, outputs, inputs, processors(out.device), may_split=kind is not PLAIN and not rotation)
    rotating: tuple[Tensor | None, ...] = (None,) * 4
    kv_heads = page_size = page_stride = 0
    if rotation is not None:
        rotating = rotation.tokens.positions, rotation.tokens.slots, rotation.rope, rotation.cache
        (kv_heads, page_size, dim), page_stride = rotation.cache.shape[2:], rotation.cache.stride(0)
        half = dim // 2
    run = t.lines // 2 if rotation is None else math.gcd(t.lines // 2, half)
    # The first layer's norm is finished. It takes the size that the others have, and so needs no kernel of its own.
    before = product.tiling(count, inputs, inputs, processors(out.device), may_split=True)
    parts = 1 if kind is ADDED or kind is SUMMED or scratch.fixed else triton.cdiv(inputs, before.lines)
    assert x.parts <= parts
    adapters = lower(x.values, layer.low_rank, scratch.fixed)
    _project[(t.programs(count, outputs) // t.split, t.split)](
        *product.operands(x.values, layer.weight, t, half, run), layer.bias, out, count, outputs, inputs,
        scratch.squares, x.parts, x.eps, scratch.partial, scratch.arrivals,
        ahead, *_pieces(kind, count, layer.weight, ahead), norm and norm.weight, scratch.normed, *rotating,
        **adapters, KIND=kind, TOKENS=t.tokens, LINES=t.lines, DEPTH=t.depth, WARP_SPLIT=t.warp_split,
        SPLIT=t.split, BOXES=t.boxes, BLOCKS=t.tokens > product.FEW_TOKENS,
        PARTS=triton.next_power_of_2(parts), HALF=half, RUN=run,
        KV_HEADS=kv_heads, PAGE=page_size, PAGE_STRIDE=page_stride, num_stages=t.stages,
        **launch_options(out.device, fp_fusion=not scratch.fixed),
    )  # fmt: skip
    return int(triton.cdiv(outputs, t.lines))


def project(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    _launch(PLAIN, x, layer, out, scratch, ahead)


def can_rotate(rotation: Rotation) -> bool:
    """A head's norm needs the whole head, which is spread over several programs."""
    dim = rotation.cache.shape[-1]
    return rotation.norms is None and dim >= 16 and dim == triton.next_power_of_2(dim)


def project_rotated(x: Normed, layer: Linear, out: Tensor, rotation: Rotation, scratch: Scratch, ahead: Tensor) -> None:
    _launch(ROTATED, x, layer, out, scratch, ahead, rotation=rotation)


def project_gated(x: Normed, layer: Linear, out: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    _launch(GATED, x, layer, out, scratch, ahead)


def add(x: Tensor, layer: Linear, residual: Tensor, scratch: Scratch, ahead: Tensor) -> None:
    _launch(SUMMED, Normed(x), layer, residual, scratch, ahead)


def add_and_norm(x: Tensor, layer: Linear, residual: Tensor, norm: Norm, scratch: Scratch, ahead: Tensor) -> Normed:
    return Normed(scratch.normed, _launch(ADDED, Normed(x), layer, residual, scratch, ahead, norm), norm.eps)
