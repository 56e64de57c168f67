from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.launch_triton import NEVER

BYTES = tl.constexpr(512)  # of a mask, for one program


@triton.jit
def _pack_survivors(
    logits: tl.tensor, lines: tl.tensor, thresholds: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    index, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BYTES + tl.arange(0, BYTES)
    line, bits = tl.load(lines + index), tl.arange(0, 8)[None, :]
    ids = places[:, None] * 8 + bits
    x = tl.load(logits + line * VOCAB + ids, ids < VOCAB, other=NEVER)
    kept = (x >= tl.load(thresholds + line)) & (x > NEVER)
    tl.store(out + index * WIDTH + places, tl.sum(kept.to(tl.int32) << bits, 1).to(tl.uint8), places < WIDTH)


def pack_survivors(logits: Tensor, lines: Tensor, thresholds: Tensor, out: Tensor) -> None:
    count, width = out.shape
    _pack_survivors[(count, triton.cdiv(width, BYTES.value))](
        logits, lines, thresholds, out, VOCAB=logits.shape[1], WIDTH=width, enable_fp_fusion=False
    )


@triton.jit
def _apply_token_bitmask(
    logits: tl.tensor, lines: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """It writes where it must, and reads no logit."""
    index, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * (8 * BYTES) + tl.arange(0, 8 * BYTES)
    allowed = tl.load(masks + index * WIDTH + ids // 8, ids < VOCAB, other=255).to(tl.int32) >> ids % 8 & 1
    tl.store(logits + tl.load(lines + index) * VOCAB + ids, NEVER, allowed == 0)


def apply_token_bitmask(logits: Tensor, lines: Tensor, masks: Tensor) -> None:
    count, width = masks.shape
    _apply_token_bitmask[(count, triton.cdiv(width, BYTES.value))](
        logits, lines, masks, VOCAB=logits.shape[1], WIDTH=width, enable_fp_fusion=False
    )
