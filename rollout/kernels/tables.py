"""The device's table of running samples, which the kernels read and advance without the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.common.request import STOP_SLOTS
from rollout.common.step import RECENT, BatchLimits
from rollout.memory import Region


class RowTables:
    """Every field is [rows] unless it says otherwise. The last row is never used: padding points at it."""

    def __init__(self, region: Region, limits: BatchLimits) -> None:
        self.rows = -(-(limits.rows + 1) // 4) * 4  # keeps each field 16-byte aligned
        self.page_size = limits.page_size
        self.tokens = region.take((self.rows, limits.context), torch.int32)
        self.pages = region.take((self.rows, limits.row_pages), torch.int32)
        # Of the layers with a window; the same, unless they have a pool of their own.
        self.window_pages = region.take(self.pages.shape, torch.int32) if limits.window_table else self.pages

        # One block, so that a single copy brings a step's results to the host.
        self.progress = region.take((2 + 2 * RECENT, self.rows), torch.int32)
        self.length, self.status = self.progress[:2]
        # [RECENT, rows], at the token's position modulo RECENT
        self.recent_tokens, recent_logprobs = self.progress[2:].chunk(2)
        self.recent_logprobs = recent_logprobs.view(torch.float32)

        # One block, so that a single copy admits any number of samples.
        self.settings = region.take((16 + STOP_SLOTS, self.rows), torch.int32)
        self.seed_low, self.seed_high, self.prompt_length, self.max_length, self.top_k, self.mode = self.settings[:6]
        self.adapter, self.prompt_hash, self.rope_shift = self.settings[6:9]  # the last is added for RoPE, after images
        floats = self.settings[9:15].view(torch.float32)
        self.temperature, self.top_p, self.min_p, self.repetition, self.frequency, self.presence = floats
        # What the last step drew for the next position, behind a wrong draft token; or -1.
        self.hint = self.settings[15]
        self.stop_ids = self.settings[16:]  # [STOP_SLOTS, rows], -1 where unused

    def pages_of(self, window: int | None) -> Tensor:
        return self.pages if window is None else self.window_pages


class StepTokens(NamedTuple):
    """The tokens that one step computes; each field is int32 [tokens]."""

    rows: Tensor
    behind: Tensor  # the row's length minus the token's position: 1 for the newest token, less for a draft token
    positions: Tensor  # found on the device; -1 for padding, a missing draft token, and rows that have finished
    slots: Tensor  # page * page_size + offset, likewise

    def first(self, count: int) -> StepTokens:
        return StepTokens(*(field[:count] for field in self))
