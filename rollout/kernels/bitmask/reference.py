from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional


def pack_survivors(logits: Tensor, lines: Tensor, thresholds: Tensor, out: Tensor) -> None:
    """For each of the `lines` of the logits, the possible tokens that reach its threshold."""
    shifts = torch.arange(8, dtype=torch.uint8, device=out.device)
    for line, mask in zip(lines.tolist(), out, strict=True):
        kept = (logits[line] >= thresholds[line]) & (logits[line] > -math.inf)
        mask.copy_((functional.pad(kept, (0, 8 * len(mask) - len(kept))).view(-1, 8) << shifts).sum(1))


def apply_token_bitmask(logits: Tensor, lines: Tensor, masks: Tensor) -> None:
    """In each of the `lines` of the logits, rule out the tokens that its mask lacks."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    for line, mask in zip(lines.tolist(), masks, strict=True):
        logits[line].masked_fill_((mask[:, None] >> shifts & 1).flatten()[: logits.shape[1]] == 0, -math.inf)
