"""Causal attention over paged keys and values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class View(NamedTuple):
    """What E sequences of Q queries each can see. It is the same for every layer with the same window."""

    cells: Tensor  # [E * kv_heads * keys] where each key is, in units of `dim` from the layer's start
    visible: Tensor  # bool [E, 1, Q, keys]


def locate(cache: Tensor, pages: Tensor, positions: Tensor, window: int | None) -> View:
    """`cache` is a layer's [pages, 2, kv_heads, page_size, dim], `pages` is [E, row_pages], `positions` is [E, Q]."""
    kv_heads, page_size, dim = cache.shape[2:]
    positions = positions.long()
    last = positions.amax(1, keepdim=True)
    first = torch.zeros_like(last) if window is None else (positions.amin(1, keepdim=True) - window + 1).clamp(min=0)
    keys = first + torch.arange(max(1, int((last - first).max()) + 1), device=cache.device)  # [E, keys]
    distance = positions[:, :, None] - keys[:, None, :]
    visible = (distance >= 0) if window is None else (distance >= 0) & (distance < window)
    # Padding repeats a real key: unwritten memory may hold NaN, which no mask removes.
    keys = torch.minimum(keys, last).clamp(min=0)
    cells = pages.gather(1, keys // page_size).long() * (last >= 0) * (cache.stride(0) // dim) + keys % page_size
    heads = torch.arange(kv_heads, device=cache.device) * page_size
    return View((cells[:, None, :] + heads[:, None]).flatten(), visible[:, None])


def attend(queries: Tensor, cache: Tensor, view: View) -> Tensor:
    """[E, Q, heads, dim] for queries of that shape. A query at position -1 gets an undefined result."""
    (count, length, heads, dim), (pages, _, kv_heads, page_size, _) = queries.shape, cache.shape
    span = (pages - 1) * (cache.stride(0) // dim) + kv_heads * page_size
    keys, values = (
        cache[:, half].as_strided((span, dim), (dim, 1)).index_select(0, view.cells).view(count, kv_heads, -1, dim)
        for half in range(2)
    )
    if length == 1:
        # The heads that share a key head act as its queries.
        grouped = queries.view(count, kv_heads, heads // kv_heads, dim)
        return functional.scaled_dot_product_attention(grouped, keys, values, view.visible).reshape(queries.shape)
    by_head = queries.transpose(1, 2)
    return functional.scaled_dot_product_attention(by_head, keys, values, view.visible, enable_gqa=True).transpose(1, 2)
