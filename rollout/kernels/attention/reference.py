"""Causal attention over paged keys and values."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollout.kernels.fp8 import reference as fp8

MAX_TAIL = 64  # the cells of a latent that are no part of the value


class ScoreMod(NamedTuple):
    """How a layer weighs its keys, where that is not the usual way."""

    scale: float | None = None  # by default, one over the root of dim
    cap: float = 0.0  # scores become cap * tanh(scores / cap)
    sinks: Tensor | None = None  # [heads] a score that takes its share of the weight, and has no value
    # int32 [T]: how many later tokens of the step each also sees. Those of a bidirectional block see to its end.
    lookahead: Tensor | None = None


NO_SCORE_MOD = ScoreMod()


class KVIndex(NamedTuple):
    """What E sequences of Q queries each can see. It is the same for every layer with the same spec."""

    offsets: Tensor  # [E * kv_heads * keys] where each key is, in units of `dim` from the layer's start
    visible: Tensor  # bool [E, 1, Q, keys]


def locate(
    cache: Tensor, pages: Tensor, positions: Tensor, window: int | None, lookahead: Tensor | None = None
) -> KVIndex:
    """`cache` is a layer's [pages, 2, kv_heads, page_size, dim], `pages` is [E, row_pages], `positions` is [E, Q]."""
    kv_heads, page_size, dim = cache.shape[2:]
    positions = positions.long()
    reach = positions if lookahead is None else torch.where(positions >= 0, positions + lookahead, -1)
    last = reach.amax(1, keepdim=True)
    first = torch.zeros_like(last) if window is None else (positions.amin(1, keepdim=True) - window + 1).clamp(min=0)
    keys = first + torch.arange(max(1, int((last - first).max()) + 1), device=cache.device)  # [E, keys]
    visible = keys[:, None, :] <= reach[:, :, None]
    if window is not None:
        visible &= keys[:, None, :] > positions[:, :, None] - window
    # Padding repeats a real key: unwritten memory may hold NaN, which no mask removes.
    keys = torch.minimum(keys, last).clamp(min=0)
    offsets = pages.gather(1, keys // page_size).long() * (last >= 0) * (cache.stride(0) // dim) + keys % page_size
    heads = torch.arange(kv_heads, device=cache.device) * page_size
    return KVIndex((offsets[:, None, :] + heads[:, None]).flatten(), visible[:, None])


def attend(
    queries: Tensor,
    cache: Tensor,
    view: KVIndex,
    score_mod: ScoreMod = NO_SCORE_MOD,
    latent: int = 0,
    scales: Tensor | None = None,
) -> Tensor:
    """[E, Q, heads, dim] for queries of that shape. A query at position -1 gets an undefined result.

    With a `latent`, the cache has only keys, and their first so many cells are the values. With `scales` it is in FP8.
    """
    (count, length, heads, dim), (pages, _, kv_heads, page_size, _) = queries.shape, cache.shape
    stride = cache.stride(0) // dim
    span = (pages - 1) * stride + kv_heads * page_size

    def gather(half: int) -> Tensor:
        rows = cache[:, half].as_strided((span, dim), (dim, 1)).index_select(0, view.offsets)
        if scales is not None:
            own = scales[:, half].flatten(1, 2)[view.offsets // stride, view.offsets % stride]
            rows = fp8.dequantize(fp8.Rows(rows, own)).to(queries.dtype)
        return rows.view(count, kv_heads, -1, dim)

    keys = gather(0)
    values = keys[..., :latent] if latent else gather(1)
    if score_mod.cap or score_mod.sinks is not None:
        return _attend_plainly(queries, keys, values, view.visible, score_mod)
    fused = partial(functional.scaled_dot_product_attention, attn_mask=view.visible, scale=score_mod.scale)
    if length == 1:
        # The heads that share a key head act as its queries.
        return fused(queries.view(count, kv_heads, heads // kv_heads, dim), keys, values).reshape(count, 1, heads, -1)
    return fused(queries.transpose(1, 2), keys, values, enable_gqa=True).transpose(1, 2)


def _attend_plainly(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, score_mod: ScoreMod) -> Tensor:
    grouped = queries.unflatten(2, (keys.shape[1], -1)).float()
    scores = torch.einsum("eqkgd,eksd->ekgqs", grouped, keys.float()) * (score_mod.scale or queries.shape[-1] ** -0.5)
    if score_mod.cap:
        scores = (scores / score_mod.cap).tanh() * score_mod.cap
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if score_mod.sinks is not None:
        total = total.logaddexp(score_mod.sinks.float().view(keys.shape[1], -1, 1, 1))
    return torch.einsum("ekgqs,eksd->eqkgd", (scores - total).exp(), values.float()).flatten(2, 3).to(queries.dtype)
