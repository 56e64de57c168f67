"""Attention over a prefix tree: one call of torch's fused attention for each branch, against the keys of its path."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant

from rollout.models.mixers import Paged
from rollout.training.packing import Packing
from rollout.training.patches import Patches
from rollout.training.policy import Policy

_IMPLEMENTATION = "rollout-packed"


def patch_attention(patches: Patches, policy: Policy, packing: Packing) -> None:
    transformers.AttentionInterface.register(_IMPLEMENTATION, tree_attention)
    for config in policy.configs:
        patches.set(config, "_attn_implementation_internal", _IMPLEMENTATION)
    for module, mixer in policy.mixers:
        if isinstance(mixer, Paged):
            patches.set(module, "rollout_packing", (packing, mixer.cache.window))


def no_mask(device: torch.device) -> Tensor:
    """Transformers hands it on as it is. Any attention but ours fails on it, and so cannot mix samples unnoticed."""
    return torch.zeros(1, 1, 0, 0, dtype=torch.bool, device=device)


@torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
def tree_attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
    """From [1, heads, T, dim] to [1, T, heads, dim]."""
    packing, window = vars(module)["rollout_packing"]
    if torch.is_autocast_enabled(q.device.type):
        v = v.to(torch.get_autocast_dtype(q.device.type))
    sizes = [piece.end - piece.start for piece in packing.pieces]
    # Split once: the gradient of each slice would be as large as the whole.
    keys, values = (each.to(v.dtype).transpose(1, 2).split(sizes, 1) for each in (k, v))
    queries = q.to(v.dtype).transpose(1, 2).split([len(path) - shared for path, shared in packing.branches], 1)
    outputs = []
    for own, lineage in zip(queries, packing.lineages, strict=True):
        seen = (torch.cat([pieces[index] for index in lineage], 1) for pieces in (keys, values))
        q, k, v = (each.transpose(1, 2) for each in (own, *seen))
        scale = options.get("scaling") or q.shape[3] ** -0.5
        outputs.append(_attend(q, k, v, scale, window, options.get("softcap"), options.get("s_aux")).transpose(1, 2))
    return torch.cat(outputs, 1), None


class _Causal(CausalBias):
    """torch's own allocates 8 bytes for each query and key, and cannot be made under selective checkpointing."""

    def __new__(cls, *_: Any) -> _Causal:
        return Tensor._make_subclass(cls, torch.empty(0))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The queries are those of the last keys."""
    count = q.shape[2]
    if window is not None:
        k, v = (each[:, :, -(count + window - 1) :] for each in (k, v))
    length, plain = k.shape[2], not cap and sinks is None
    causal = plain and (window is None or length <= window)
    grouped = causal and _flash_takes_groups(q, k, v)
    if not grouped:
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    if causal:
        bias = _Causal(CausalVariant.LOWER_RIGHT, count, length)
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale, enable_gqa=grouped)
    visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count)
    if window is not None:
        visible = visible.triu(length - count - window + 1)
    if plain:
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    scores = (q @ k.mT).float() * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(-1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v


def _flash_takes_groups(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The other fused kernels need a key head for each query head."""
    cuda = torch.backends.cuda
    return q.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, True))
