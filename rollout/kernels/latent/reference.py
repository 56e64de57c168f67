"""MLA (DeepSeek-AI, 2024) with its up-projection absorbed, so that attention reads the cached latent itself.

A head's keys are K @ latent and its values V @ latent. So its query is multiplied by K, and its output by V. Beside the
latent, the cache has a rotary key that all heads share.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.layers.reference import rms_norm, rotate
from rollout.kernels.lora.reference import LoRAArgs
from rollout.kernels.operands import RMSNorm, RopeArgs


class UpProjection(NamedTuple):
    weight: Tensor  # [heads, key_dim + value_dim, latent]: each head's K, and then its V
    lora_args: LoRAArgs | None = None


def store_latent(compressed: Tensor, norm: RMSNorm, queries: Tensor, out: Tensor, rope_args: RopeArgs) -> None:
    """Norm the latent and rotate the key of `compressed` [T, latent + rotary], and cache them.

    Also rotate the end of `queries` [T, heads, key_dim + rotary] into that of `out` [T, heads, latent + rotary].
    """
    tokens, rope, cache = rope_args.tokens, rope_args.rope, rope_args.cache
    rotary, page_size = rope.shape[1], cache.shape[3]
    out[..., -rotary:] = rotate(queries[..., -rotary:], rope, tokens.positions, rope_args.interleaved)
    key = rotate(compressed[:, None, -rotary:], rope, tokens.positions, rope_args.interleaved)[:, 0]
    latent = rms_norm(compressed[:, :-rotary], norm, torch.empty_like(compressed[:, :-rotary])).values
    live = tokens.slots >= 0
    slots = tokens.slots[live].long()
    cache[slots // page_size, 0, 0, slots % page_size] = torch.cat([latent, key.to(cache.dtype)], 1)[live]


def absorb_keys(queries: Tensor, up: UpProjection, out: Tensor, batch_invariant: bool) -> None:
    """From [T, heads, key_dim] to [T, heads, latent]."""
    _by_head(queries, up, out, slice(queries.shape[2]), batch_invariant, transposed=False)


def expand_values(attended: Tensor, up: UpProjection, out: Tensor, batch_invariant: bool) -> None:
    """From [T, heads, latent] to [T, heads, value_dim]."""
    _by_head(attended, up, out, slice(-out.shape[2], None), batch_invariant, transposed=True)


def _by_head(x: Tensor, up: UpProjection, out: Tensor, rows: slice, batch_invariant: bool, *, transposed: bool) -> None:
    def times(x: Tensor, *matrices: Tensor) -> Tensor:
        for matrix in reversed(matrices) if transposed else matrices:
            x = x @ (matrix.mT if transposed else matrix)
        return x

    step = 1 if batch_invariant else len(x)
    for first in range(0, len(x), step):
        own = x[first : first + step].transpose(0, 1).contiguous()  # [heads, tokens, in]
        result = times(own, up.weight[:, rows])
        if up.lora_args is not None:
            lora_blocks, place, _ = up.lora_args
            adapters = lora_blocks.adapters[lora_blocks.rows[first : first + own.shape[1]].long(), None]
            for lora_block, adapter in lora_blocks.listed:
                b = place.b(lora_block, 0).unflatten(0, up.weight.shape[:2])[:, rows]
                result += torch.where(adapters == adapter, times(own, b, place.a(lora_block, 0)), 0)
        out[first : first + step] = result.transpose(0, 1)
