"""Plans split-KV decoding on the device, as a list of work items. `attention.triton` describes them."""

from __future__ import annotations

import triton
import triton.language as tl

from rollout.kernels.launch_triton import pdl_wait

# An item: first token, token count, row, first page, end page, KV split, the first page's id, and its key count.
ITEM = tl.constexpr(8)
MAX_KV_SPLITS = tl.constexpr(32)  # that one range is cut into
SEGMENT = tl.constexpr(2)  # log2 of the pages in the shortest segment
NO_WINDOW = tl.constexpr(1 << 30)  # the window of a layer that has none


@triton.jit
def segment_of(page: tl.tensor) -> tl.tensor:
    """The first eight segments have 2 ** SEGMENT pages. From there on, every four have twice as many as before."""
    doublings = tl.maximum(((page >> SEGMENT).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 129, 0)
    return 4 * doublings + (page >> (SEGMENT + doublings))


@triton.jit
def segment_start(segment: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(segment // 4 - 1, 0)
    return (segment - 4 * doublings) << (SEGMENT + doublings)


def count_segments(pages: int) -> int:
    doublings = max((pages - 1 >> SEGMENT.value).bit_length() - 3, 0)
    return int(4 * doublings + (pages - 1 >> SEGMENT.value + doublings)) + 1


@triton.jit
def _ranges(
    tokens: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    shared: tl.tensor,
    siblings: tl.tensor,
    window: tl.tensor,
    PAGE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where tokens' shared pages start and end, how many siblings they lead, and where their own start and end."""
    inside = tokens < count
    common = tl.load(shared + tokens, inside, other=-1)
    position = tl.where(common < 0, -1, tl.load(positions + tokens, inside, other=-1))
    common = tl.maximum(common, 0)
    if BATCH_INVARIANT:
        common = segment_start(segment_of(tl.where(window == NO_WINDOW, common, 0)))
    # Siblings may have come unequally far. Each is past the shared pages, so none looks further back than this.
    first = tl.maximum(common - tl.cdiv(window, PAGE), 0)
    start = tl.maximum(common, tl.maximum(position - window + 1, 0) // PAGE)
    end = tl.where(position < 0, start, position // PAGE + 1)
    return first, common, tl.where(common > 0, tl.load(siblings + tokens, inside, other=0), 0), start, end


@triton.jit
def _split_range(
    start: tl.tensor, end: tl.tensor, stride: tl.tensor, BATCH_INVARIANT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For a range of pages, the pages in each KV split and the number of splits."""
    if BATCH_INVARIANT:
        return stride, tl.where(end > start, segment_of(tl.maximum(end - 1, 0)) - segment_of(start) + 1, 0)
    else:
        stride = tl.maximum(stride, tl.cdiv(end - start, MAX_KV_SPLITS))
        return stride, tl.cdiv(end - start, stride)


@triton.jit
def _list_range(
    items: tl.tensor,
    at: tl.tensor,
    kv_splits: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    first_split: tl.tensor,
    pages: tl.tensor,
    keys: tl.tensor,
    PAGE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    kv_split = tl.arange(0, 2 * MAX_KV_SPLITS if BATCH_INVARIANT else MAX_KV_SPLITS)
    if BATCH_INVARIANT:
        segment = segment_of(start) + kv_split
        low = tl.maximum(segment_start(segment), start)
        high = segment_start(segment + 1)
    else:
        low, high = start + kv_split * stride, start + (kv_split + 1) * stride
    item, exists = items + (1 + at + kv_split) * ITEM, kv_split < kv_splits
    tl.store(item, token, exists)
    tl.store(item + 1, count, exists)
    tl.store(item + 2, row, exists)
    tl.store(item + 3, low, exists)
    tl.store(item + 4, tl.minimum(high, end), exists)
    tl.store(item + 5, first_split + kv_split, exists)
    tl.store(item + 6, tl.load(pages + low, exists), exists)
    tl.store(item + 7, tl.minimum(keys - low * PAGE, PAGE), exists)


@triton.jit(do_not_specialize=["count", "window", "wanted"])
def list_items(
    rows: tl.tensor,
    positions: tl.tensor,
    shared: tl.tensor,
    siblings: tl.tensor,
    items: tl.tensor,
    first_splits: tl.tensor,
    pages: tl.tensor,
    row_pages: int,
    count: int,
    window: int,
    wanted: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program lists one token's items. To know where they go, it counts those of all tokens."""
    pdl_wait(USE_PDL)
    me, tokens = tl.program_id(0), tl.arange(0, BLOCK)
    first, common, led, start, end = _ranges(tokens, count, positions, shared, siblings, window, PAGE, BATCH_INVARIANT)
    stride = tl.maximum(tl.cdiv(tl.sum(end - start + tl.where(led > 0, common - first, 0)), wanted), 1)
    _, shared_splits = _split_range(first, common, stride, BATCH_INVARIANT)
    _, own_splits = _split_range(start, end, stride, BATCH_INVARIANT)
    shared_items = tl.where(led > 0, shared_splits, 0)
    # The shared items are the heavy ones, so they go first.
    shared_at = tl.sum(tl.where(tokens < me, shared_items, 0))
    own_at = tl.sum(shared_items + tl.where(tokens < me, own_splits, 0))
    first_split = tl.sum(tl.where(tokens < me, shared_splits + own_splits, 0))

    my_first, my_common, my_led, my_start, my_end = _ranges(
        me, count, positions, shared, siblings, window, PAGE, BATCH_INVARIANT
    )
    shared_stride, my_shared = _split_range(my_first, my_common, stride, BATCH_INVARIANT)
    own_stride, my_own = _split_range(my_start, my_end, stride, BATCH_INVARIANT)
    row = tl.load(rows + me)
    pages, keys = pages + row * row_pages, tl.load(positions + me) + 1
    led_items = tl.where(my_led > 0, my_shared, 0)
    _list_range(
        items,
        shared_at,
        led_items,
        me,
        my_led,
        row,
        my_first,
        my_common,
        shared_stride,
        0,
        pages,
        NO_WINDOW.value,
        PAGE,
        BATCH_INVARIANT,
    )
    _list_range(
        items, own_at, my_own, me, 1, row, my_start, my_end, own_stride, my_shared, pages, keys, PAGE, BATCH_INVARIANT
    )
    tl.store(first_splits + me, first_split)
    if me == count - 1:
        tl.store(first_splits + count, first_split + my_shared + my_own)
        tl.store(items, own_at + my_own)
