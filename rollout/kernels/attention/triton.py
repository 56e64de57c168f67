"""Paged FlashAttention in Triton, with split-KV decoding and cascade attention over a group's shared prefix.

All work is a list of items: some consecutive tokens, and a range of one row's pages. A program takes one item and one
KV head, and packs the tokens' query heads of that GQA group into one tile. A prefill chunk makes items that see their
whole range. Decoding makes two kinds, on the device: siblings against the pages they share, which are thus read once,
and each token against its own. Long ranges are split so that they fill the GPU, and the KV splits are merged by their
log-sum-exp (LSE), in `merge_triton`.

With BATCH_INVARIANT, a query's result does not depend on the step that it is in. Ranges are then split at the ends of
segments, which lie at absolute positions, in prefill too; and the segments are merged one by one, from the first.

With a TAIL, the cache has one latent for all heads, DIM + TAIL wide, whose first DIM cells are also the value. That is
MLA with its projections absorbed. KV_HEADS is then only the number of programs that share the heads.

With `scales`, the cache holds FP8 codes. They are multiplied as they are, and the scales go into scores and weights.
"""

from __future__ import annotations

import triton
import triton.language as tl

from rollout.kernels.attention import reference
from rollout.kernels.attention.merge_triton import merge, merge_sink
from rollout.kernels.attention.work_items_triton import ITEM, segment_of, segment_start
from rollout.kernels.fp8.convert_triton import decode_pairs
from rollout.kernels.launch_triton import LOG2_E, pdl_wait, prefetch

MAX_TAIL = tl.constexpr(reference.MAX_TAIL)
BOOST = tl.constexpr(256.0)  # keeps a weight times its value's scale within float16's normal numbers


@triton.jit
def _load_fp8(
    first: tl.tensor, written: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The even cells of each key or value, and the odd. Shared memory moves 16 bits in bulk, and bytes one by one."""
    pairs = tl.arange(0, BLOCK_DIM // 2)[None, :]
    cells = first.to(tl.pointer_type(tl.uint16)) + tl.arange(0, written.shape[0])[:, None] * (DIM // 2) + pairs
    return decode_pairs(tl.load(cells, written[:, None] & (pairs < DIM // 2), other=0), dtype)


@triton.jit
def _attend_item(
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    first_page: tl.tensor,
    end_page: tl.tensor,
    window: tl.tensor,
    lookahead: tl.tensor,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each query's output and LSE; then its token, its head and whether it is real."""
    GQA_GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_PAGE: tl.constexpr = PAGE // BLOCK_N
    FACTOR: tl.constexpr = 2 * SCALE / CAP if CAP > 0 else LOG2_E * SCALE
    kv_head = tl.program_id(0) % KV_HEADS
    lines = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_DIM)
    offsets = tl.arange(0, BLOCK_N)
    real = lines < count * GQA_GROUP
    token, head = first_token + lines // GQA_GROUP, kv_head * GQA_GROUP + lines % GQA_GROUP
    in_dim = dims[None, :] < DIM
    WIDTH: tl.constexpr = DIM + TAIL
    queries = (token.to(tl.int64) * (HEADS if TAIL else HEADS + 2 * KV_HEADS) + head)[:, None] * WIDTH
    q = tl.load(qkv + (queries + dims[None, :]), real[:, None] & in_dim, other=0.0)
    if scales is not None:
        if q.dtype == tl.bfloat16:  # one instruction makes two float16 of FP8 codes, but no bfloat16
            q = q.to(tl.float16)
        q, q_odd = tl.split(tl.reshape(q, [BLOCK_M, BLOCK_DIM // 2, 2]))
    if TAIL:
        tail = DIM + tl.arange(0, MAX_TAIL)[None, :]
        q_tail = tl.load(qkv + queries + tail, real[:, None] & (tail < WIDTH), other=0.0)
    position = tl.load(positions + token, real, other=-1)
    if lookahead is not None:  # a query stands at the last key that it sees, with its window longer by as much
        ahead = tl.load(lookahead + token, position >= 0, other=0)
        position += ahead
        window = (window + ahead)[:, None]
    last = tl.max(position)

    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    out = tl.zeros([BLOCK_M, BLOCK_DIM if scales is None else BLOCK_DIM // 2], tl.float32)
    odd = out
    tile = cache + (0 if TAIL else kv_head) * (PAGE * DIM) + offsets[:, None] * WIDTH + dims[None, :]
    for index in range(first_page * TILES_PER_PAGE, end_page * TILES_PER_PAGE):
        page_start = tl.load(pages + index // TILES_PER_PAGE).to(tl.int64) * PAGE_STRIDE
        page = tile + page_start + index % TILES_PER_PAGE * (BLOCK_N * WIDTH)
        keys = index * BLOCK_N + offsets
        written = (keys <= last)[:, None] & in_dim  # the rest may hold NaN
        if scales is None:
            k = tl.load(page, written, other=0.0)
            v = k if TAIL else tl.load(page + KV_HEADS * PAGE * DIM, written, other=0.0)
        else:
            first = kv_head * PAGE + index % TILES_PER_PAGE * BLOCK_N  # of the page's keys
            codes = cache + page_start + first * DIM
            k, k_odd = _load_fp8(codes, keys <= last, DIM, BLOCK_DIM, q.dtype)
            v, v_odd = _load_fp8(codes + KV_HEADS * PAGE * DIM, keys <= last, DIM, BLOCK_DIM, q.dtype)
            # Without a mask, these are a few wide loads. With one, they take a sixth of the loop's instructions.
            steps = scales + tl.multiple_of(page_start // 4, 4) + first + offsets
            k_scale = tl.load(steps)
            v_scale = tl.where(keys <= last, tl.load(steps + KV_HEADS * PAGE) * BOOST, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if scales is not None:
            scores = tl.dot(q_odd, tl.trans(k_odd), scores, input_precision="ieee")
        if TAIL:
            cells = cache + page_start + (keys % PAGE)[:, None] * WIDTH + tail
            k_tail = tl.load(cells, (keys <= last)[:, None] & (tail < WIDTH), other=0.0)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores *= FACTOR if scales is None else (k_scale * FACTOR)[None, :]
        if CAP > 0:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores) - 1) * (LOG2_E * CAP)
        # Unsigned, a key ahead of the query is further away than any window.
        distance = (position[:, None] - keys[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        if BATCH_INVARIANT:  # in whole multiples of 2 ** -23, whose sum is the same in any order
            units = tl.sum((p + 1).to(tl.int32, bitcast=True) - 0x3F800000, 1)
            total = total * alpha + units.to(tl.float32) * 2.0**-23
        else:
            total = total * alpha + tl.sum(p, 1)
        if scales is not None:
            p *= v_scale[None, :]
            odd = tl.dot(p.to(v.dtype), v_odd, odd * alpha[:, None], input_precision="ieee")
        out = tl.dot(p.to(v.dtype), v, out * alpha[:, None], input_precision="ieee")
        row_max = new_max
    if scales is not None:
        out = tl.interleave(out, odd) * (1 / BOOST)
    total = tl.where(total == 0, 1.0, total)  # no key was visible: the KV split gets an LSE of -1e30
    return out * (1 / total)[:, None], row_max + tl.log2(total), token, head, real


@triton.jit(do_not_specialize=["window"])
def _prefill_attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    lookahead: tl.tensor,
    row_pages: int,
    window: int,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    for index in range(tl.program_id(0) // KV_HEADS, tl.load(items), tl.num_programs(0) // KV_HEADS):
        item = items + (1 + index) * 4
        first_token = tl.load(item)
        count = tl.load(item + 1)
        row = tl.load(item + 2)
        start = tl.load(item + 3)
        first_page = tl.maximum(start - window + 1, 0) // PAGE
        end = start + count
        if lookahead is not None:
            end += tl.load(lookahead + first_token + count - 1)
        end_page = tl.cdiv(end, PAGE)
        segment = segment_of(first_page)
        result, lse, token, head, real = _attend_item(
            qkv,
            cache,
            scales,
            pages + row * row_pages,
            positions,
            first_token,
            count,
            first_page,
            tl.minimum(segment_start(segment + 1), end_page) if BATCH_INVARIANT else end_page,
            window,
            lookahead,
            BLOCK_M,
            HEADS,
            KV_HEADS,
            DIM,
            BLOCK_DIM,
            TAIL,
            PAGE,
            PAGE_STRIDE,
            BLOCK_N,
            SCALE,
            CAP,
            BATCH_INVARIANT,
        )
        total = tl.full([BLOCK_M], 1.0, tl.float32)
        if BATCH_INVARIANT:
            for later in range(segment + 1, segment_of(end_page - 1) + 1):
                values, own, token, head, real = _attend_item(
                    qkv,
                    cache,
                    scales,
                    pages + row * row_pages,
                    positions,
                    first_token,
                    count,
                    segment_start(later),
                    tl.minimum(segment_start(later + 1), end_page),
                    window,
                    lookahead,
                    BLOCK_M,
                    HEADS,
                    KV_HEADS,
                    DIM,
                    BLOCK_DIM,
                    TAIL,
                    PAGE,
                    PAGE_STRIDE,
                    BLOCK_N,
                    SCALE,
                    CAP,
                    BATCH_INVARIANT,
                )
                result, lse, total = merge(result, lse, total, values, own)
        if sinks is not None:
            result, lse, total = merge_sink(result, lse, total, tl.load(sinks + head, real, 0.0))
        if BATCH_INVARIANT or sinks is not None:
            result *= (1 / total)[:, None]
        tl.store(out + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + dims, result, real[:, None] & (dims < DIM))


@triton.jit
def _attend_split(
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    first_splits: tl.tensor,
    kv_splits: tl.tensor,
    lses: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    first_page: tl.tensor,
    end_page: tl.tensor,
    kv_split: tl.tensor,
    window: tl.tensor,
    BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    lines = tl.arange(0, BLOCK_M) // (HEADS // KV_HEADS)
    kv_split += tl.load(first_splits + first_token + lines, lines < count, other=0)
    result, lse, _, head, real = _attend_item(
        qkv,
        cache,
        scales,
        pages,
        positions,
        first_token,
        count,
        first_page,
        end_page,
        window,
        None,
        BLOCK_M,
        HEADS,
        KV_HEADS,
        DIM,
        BLOCK_DIM,
        TAIL,
        PAGE,
        PAGE_STRIDE,
        BLOCK_N,
        SCALE,
        CAP,
        BATCH_INVARIANT,
    )
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    tl.store(kv_splits + (kv_split * HEADS + head)[:, None] * DIM + dims, result, real[:, None] & (dims < DIM))
    tl.store(lses + kv_split * HEADS + head, lse, real)


@triton.jit
def _attend_split_in_either_tile(
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    first_splits: tl.tensor,
    kv_splits: tl.tensor,
    lses: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    first_page: tl.tensor,
    end_page: tl.tensor,
    kv_split: tl.tensor,
    window: tl.tensor,
    SHARED_BLOCK_M: tl.constexpr,
    PRIVATE_BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    if count * (HEADS // KV_HEADS) <= PRIVATE_BLOCK_M:
        _attend_split(
            qkv,
            cache,
            scales,
            pages,
            positions,
            first_splits,
            kv_splits,
            lses,
            first_token,
            count,
            first_page,
            end_page,
            kv_split,
            window,
            PRIVATE_BLOCK_M,
            HEADS,
            KV_HEADS,
            DIM,
            BLOCK_DIM,
            TAIL,
            PAGE,
            PAGE_STRIDE,
            BLOCK_N,
            SCALE,
            CAP,
            BATCH_INVARIANT,
        )
    else:
        _attend_split(
            qkv,
            cache,
            scales,
            pages,
            positions,
            first_splits,
            kv_splits,
            lses,
            first_token,
            count,
            first_page,
            end_page,
            kv_split,
            window,
            SHARED_BLOCK_M,
            HEADS,
            KV_HEADS,
            DIM,
            BLOCK_DIM,
            TAIL,
            PAGE,
            PAGE_STRIDE,
            BLOCK_N,
            SCALE,
            CAP,
            BATCH_INVARIANT,
        )


@triton.jit(do_not_specialize=["window", "beside_prefill"])
def _decode_attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    items: tl.tensor,
    first_splits: tl.tensor,
    kv_splits: tl.tensor,
    lses: tl.tensor,
    row_pages: int,
    window: int,
    beside_prefill: int,
    SHARED_BLOCK_M: tl.constexpr,
    PRIVATE_BLOCK_M: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    index, listed = tl.program_id(0) // KV_HEADS, tl.load(items)
    item = items + (1 + index) * ITEM  # after the count of items
    exists = index < listed
    first_token = tl.load(item)
    count = tl.load(item + 1)
    row = tl.load(item + 2)
    first_page = tl.load(item + 3)
    end_page = tl.load(item + 4)
    kv_split = tl.load(item + 5)
    # The first page can be on its way while the queries are still being made.
    halves = tl.arange(0, 128)  # a lane each for keys and values
    first = cache + tl.load(item + 6).to(tl.int64) * PAGE_STRIDE
    first += (halves * KV_HEADS + (0 if TAIL else tl.program_id(0) % KV_HEADS)) * (PAGE * DIM)
    size = tl.load(item + 7) * ((DIM + TAIL) * cache.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
    prefetch(first.to(tl.int64), tl.where(exists & (halves < (1 if TAIL else 2)), size, 0), USE_PDL)
    # Nothing here needs the prefill's result, so both run at once. One program waits, for the next kernel's sake.
    if (beside_prefill == 0) | (tl.program_id(0) == tl.num_programs(0) - 1):
        pdl_wait(USE_PDL)
    if BATCH_INVARIANT:  # segments can be many more than programs
        # Each turn reads its own item. Triton 3.6 loses a value that a loop carries on only as an inner loop's bound.
        for turn in range(index, listed, tl.num_programs(0) // KV_HEADS):
            own = items + (1 + turn) * ITEM
            _attend_split_in_either_tile(
                qkv,
                cache,
                scales,
                pages + tl.load(own + 2) * row_pages,
                positions,
                first_splits,
                kv_splits,
                lses,
                tl.load(own),
                tl.load(own + 1),
                tl.load(own + 3),
                tl.load(own + 4),
                tl.load(own + 5),
                window,
                SHARED_BLOCK_M,
                PRIVATE_BLOCK_M,
                HEADS,
                KV_HEADS,
                DIM,
                BLOCK_DIM,
                TAIL,
                PAGE,
                PAGE_STRIDE,
                BLOCK_N,
                SCALE,
                CAP,
                BATCH_INVARIANT,
            )
    elif exists:
        _attend_split_in_either_tile(
            qkv,
            cache,
            scales,
            pages + row * row_pages,
            positions,
            first_splits,
            kv_splits,
            lses,
            first_token,
            count,
            first_page,
            end_page,
            kv_split,
            window,
            SHARED_BLOCK_M,
            PRIVATE_BLOCK_M,
            HEADS,
            KV_HEADS,
            DIM,
            BLOCK_DIM,
            TAIL,
            PAGE,
            PAGE_STRIDE,
            BLOCK_N,
            SCALE,
            CAP,
            BATCH_INVARIANT,
        )
