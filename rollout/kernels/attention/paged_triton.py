"""Picks the tiles of the attention kernels, holds their buffers, and launches them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rollout.kernels.attention.merge_triton import _merge_kv_splits
from rollout.kernels.attention.reference import NO_SCORE_MOD, ScoreMod
from rollout.kernels.attention.triton import _decode_attention, _prefill_attention
from rollout.kernels.attention.work_items_triton import ITEM, NO_WINDOW, count_segments, list_items
from rollout.kernels.launch_triton import launch_options, leave_room, num_sms, shared_memory
from rollout.kernels.tables import RowTables, StepTokens
from rollout.memory import Region


class AttentionConfig(NamedTuple):
    block_m: int  # queries in the tile of a prompt's tokens, or of siblings
    num_stages: int
    num_warps: int
    waves: int  # programs for each SM that ranges are split for


def _pick_block_n(page_size: int, head_bytes: int, shared_bytes: int, latent: bool) -> int:
    """Keys at a time: as many as leave shared memory for two stages of keys and values, and for 32 queries."""
    per_key = 2.5 if latent else 4  # a latent is both, and has a tail
    fitting = (keys for keys in (64, 32) if keys <= page_size and (per_key * keys + 32) * head_bytes < shared_bytes)
    return next(fitting, 16)


class PagedAttention:
    """For the layers of one cache spec."""

    def __init__(
        self,
        region: Region,
        tables: RowTables,
        heads: int,
        cache: Tensor,
        window: int | None,
        max_decoding: int,
        batch_invariant: bool = False,
        latent: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`cache` is any one layer's [pages, 2, kv_heads, page_size, dim]. `latent` is as in the reference.

        `dtype` is that of the queries, if the cache has another.
        """
        kv_heads, page_size, dim = cache.shape[2:]
        tail = dim - latent if latent else 0
        if latent:  # a tile's outputs must fit in registers
            dim, kv_heads = latent, next(n for n in range(1, heads + 1) if heads % n == 0 and heads <= 32 * n)
        self._pages, self._device = tables.pages_of(window), cache.device
        self._heads, self._kv_heads, self._dim = heads, kv_heads, dim
        self._window = NO_WINDOW.value if window is None else window
        self._max_decoding, self._batch_invariant = max_decoding, batch_invariant
        self._gqa_group, self._latent, self._fp8 = heads // kv_heads, bool(latent), cache.dtype == torch.uint8
        block_dim = max(32 if self._fp8 else 16, triton.next_power_of_2(dim))
        self._head_bytes = block_dim * (dtype or cache.dtype).itemsize
        self._shared_bytes = shared_memory(cache.device)
        self._shape = {
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "BLOCK_DIM": block_dim,
            "TAIL": tail,
            "PAGE": page_size,
            "PAGE_STRIDE": cache.stride(0),
            "BLOCK_N": _pick_block_n(page_size, self._head_bytes, self._shared_bytes, bool(latent)),
        }
        counts = range(1, max_decoding + 1)
        kv_splits = max(self._wanted(count) * self.tokens_per_tile(count) + 2 * count for count in counts)
        items = max(map(self._programs, counts))
        if batch_invariant:
            kv_splits = max_decoding * count_segments(tables.pages.shape[1])
        self._items = region.take((1 + max(items, kv_splits * batch_invariant), ITEM.value), torch.int32)
        self._first_splits = region.take((max_decoding + 1,), torch.int32)
        self._kv_splits = region.take((kv_splits, heads, dim), torch.float32)
        self._lse = region.take((kv_splits, heads), torch.float32)

    def tokens_per_tile(self, count: int = 0) -> int:
        """The most siblings in an item when `count` tokens decode; by default, the most tokens of a prompt."""
        return self._pick_config(count).block_m // self._gqa_group

    def _pick_config(self, count: int) -> AttentionConfig:
        """For `count` decoding tokens, from sweeps on an H100 and an H200."""
        least, dim = max(16, triton.next_power_of_2(self._gqa_group)), self._dim
        if 96 * self._head_bytes >= self._shared_bytes:
            return AttentionConfig(least, 1, 4, waves=2)
        if not count and (dim, self._head_bytes) == (256, 512) and self._shared_bytes >= 200_000 and not self._fp8:
            return AttentionConfig(max(64, least), 3, 4, waves=1)
        if 512 * self._head_bytes >= self._shared_bytes:
            return AttentionConfig(max(32, least), 2, 4 if dim <= 256 or self._latent else 8, waves=2)
        if dim <= 64:
            return AttentionConfig(max(64, least), 5, 4, waves=1 if count <= 8 else 2 if count <= 128 else 4)
        if self._fp8 and not count:
            return AttentionConfig(max(64, least), 2, 4, waves=1)
        if self._fp8 and count > 8:  # converting the codes takes many warps on each SM
            return AttentionConfig(max(32, least), 2, 2, waves=3 if count <= 64 else 8)
        # Segments are short, as are most of very many items, and light programs hide each other's start.
        if count > (16 if self._batch_invariant else 256):
            return AttentionConfig(max(32, least), 3, 2, waves=4)
        return AttentionConfig(max(64, least), 5, 4, waves=1 if count <= 64 else 2)

    def _pick_merge_tile(self, count: int) -> tuple[int, int]:
        """Heads and KV splits. Few tokens have many splits each, and many tokens have few."""
        if count <= 128:
            return (1, 16) if count <= 16 else (2, 4)
        return max(1, 512 // self._shape["BLOCK_DIM"]), 2

    def _wanted(self, count: int) -> int:
        return -(-self._pick_config(count).waves * num_sms(self._device) // self._kv_heads)

    def _programs(self, count: int) -> int:
        if self._batch_invariant:
            return self._wanted(count) + 4 * count
        # As many as there can be items. Each range may round up by one; a token has one, and two can share another.
        return self._wanted(count) + count + count // 2

    def list_items(self, tokens: StepTokens, shared: Tensor, siblings: Tensor) -> None:
        """Plan the decoding of `tokens`, for all layers.

        Token t shares its first `shared[t]` pages with a run of neighbours. `siblings[t]` is the length of the run at
        its first token (from 2 to `tokens_per_tile`), and 0 elsewhere. A token with a negative `shared[t]` is left out.
        """
        count, pages = len(tokens.rows), self._pages
        list_items[(count,)](
            tokens.rows,
            tokens.positions,
            shared,
            siblings,
            self._items,
            self._first_splits,
            pages,
            pages.stride(0),
            count,
            self._window,
            self._wanted(count),
            PAGE=self._shape["PAGE"],
            BLOCK=triton.next_power_of_2(self._max_decoding),
            BATCH_INVARIANT=self._batch_invariant,
            **launch_options(self._device),
        )

    def decode(
        self,
        qkv: Tensor,
        cache: Tensor,
        tokens: StepTokens,
        out: Tensor,
        score_mod: ScoreMod = NO_SCORE_MOD,
        scales: Tensor | None = None,
        beside_prefill: bool = False,
    ) -> None:
        """Write [T, heads, dim] to `out`, for the tokens of `list_items`.

        It reads the items while the previous kernel may still run, so that must not be `list_items` itself. If that is
        this layer's `prefill`, it can run `beside_prefill`.
        """
        count, pages = len(tokens.rows), self._pages
        config = self._pick_config(count)
        kernel = _decode_attention[(self._programs(count) * self._kv_heads,)](
            qkv,
            cache,
            scales,
            pages,
            tokens.positions,
            self._items,
            self._first_splits,
            self._kv_splits,
            self._lse,
            pages.stride(0),
            self._window,
            int(beside_prefill),
            SHARED_BLOCK_M=config.block_m,
            PRIVATE_BLOCK_M=max(16, triton.next_power_of_2(self._gqa_group)),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **self._constants(score_mod),
        )
        leave_room(kernel)
        block_heads, block_splits = self._pick_merge_tile(count)
        kernel = _merge_kv_splits[(count, triton.cdiv(self._heads, block_heads))](
            self._kv_splits,
            self._lse,
            self._first_splits,
            tokens.positions,
            out,
            score_mod.sinks,
            HEADS=self._heads,
            DIM=self._dim,
            BLOCK_DIM=self._shape["BLOCK_DIM"],
            BLOCK_HEADS=block_heads,
            BLOCK_SPLITS=block_splits,
            BATCH_INVARIANT=self._batch_invariant,
            num_warps=4 if block_heads >= 8 else 1,
            num_stages=1,
            **launch_options(self._device, fp_fusion=not self._batch_invariant),
        )
        leave_room(kernel)

    def prefill(
        self,
        qkv: Tensor,
        cache: Tensor,
        tokens: StepTokens,
        items: Tensor,
        programs: int,
        out: Tensor,
        score_mod: ScoreMod = NO_SCORE_MOD,
        scales: Tensor | None = None,
    ) -> None:
        """`items` starts with their count. Each further line is (first token, tokens, row, first position).

        An item has up to `tokens_per_tile` tokens. Any number of `programs` works; one for each item is best.
        """
        config, pages = self._pick_config(0), self._pages
        _prefill_attention[(programs * self._kv_heads,)](
            qkv,
            cache,
            scales,
            pages,
            tokens.positions,
            items,
            out,
            score_mod.sinks,
            score_mod.lookahead,
            pages.stride(0),
            self._window,
            BLOCK_M=config.block_m,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            **self._constants(score_mod),
        )

    def _constants(self, score_mod: ScoreMod) -> dict[str, Any]:
        own = {
            "SCALE": score_mod.scale or (self._dim + self._shape["TAIL"]) ** -0.5,
            "CAP": score_mod.cap,
            "BATCH_INVARIANT": self._batch_invariant,
        }
        return {**self._shape, **own, **launch_options(self._device, fp_fusion=not self._batch_invariant)}
