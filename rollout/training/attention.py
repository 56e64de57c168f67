"""Attention over a prefix tree, in place of the model's own."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rollout.kernels import for_tensor
from rollout.kernels.attention.reference import ScoreMod
from rollout.kernels.tree_attention.reference import attend_branch
from rollout.models.mixers import Paged
from rollout.training.packing import Packing
from rollout.training.patches import Patches
from rollout.training.policy import Policy

_IMPLEMENTATION = "rollout-packed"


def patch_attention(patches: Patches, policy: Policy, packing: Packing) -> None:
    transformers.AttentionInterface.register(_IMPLEMENTATION, _as_transformers_calls_it)
    for config in policy.configs:
        patches.set(config, "_attn_implementation_internal", _IMPLEMENTATION)
    tree = None
    if _has_kernel(policy.device):
        ends, depths = (torch.from_numpy(each).int().to(policy.device) for each in (packing.ends, packing.positions))
        tree = for_tensor("tree_attention", ends).Tree(ends, depths)
    for module, mixer in policy.mixers:
        if isinstance(mixer, Paged):
            patches.set(module, "rollout_packing", (packing, tree, mixer.cache.window))


def _has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def no_mask(device: torch.device) -> Tensor:
    """Transformers hands it on as it is. Any attention but ours fails on it, and so cannot mix samples unnoticed."""
    return torch.zeros(1, 1, 0, 0, dtype=torch.bool, device=device)


def _as_transformers_calls_it(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """From [1, heads, T, dim] to [1, T, heads, dim]."""
    score_mod = ScoreMod(options.get("scaling"), options.get("softcap") or 0.0, options.get("s_aux"))
    return tree_attention(module, *(each.squeeze(0).transpose(0, 1) for each in (q, k, v)), score_mod)[None], None


@torch.compiler.disable  # type: ignore[misc,untyped-decorator,unused-ignore]
def tree_attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, score_mod: ScoreMod) -> Any:
    """All are [T, heads, dim]."""
    packing, tree, window = vars(module)["rollout_packing"]
    dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else v.dtype
    q, k, v = (each.to(dtype) for each in (q, k, v))
    if tree is None or dtype.itemsize != 2:
        return _by_branch(q, k, v, packing, window, score_mod)
    return _Attend.apply(q.contiguous(), k.contiguous(), v.contiguous(), score_mod.sinks, tree, window, score_mod)


def _by_branch(q: Tensor, k: Tensor, v: Tensor, packing: Packing, window: int | None, score_mod: ScoreMod) -> Tensor:
    sizes = [piece.end - piece.start for piece in packing.pieces]
    keys, values = k.split(sizes), v.split(sizes)  # once: the gradient of each slice would be as large as the whole
    queries = q.split([len(path) - shared for path, shared in packing.branches])
    outputs = []
    for own, lineage in zip(queries, packing.lineages, strict=True):
        seen = (torch.cat([pieces[index] for index in lineage]) for pieces in (keys, values))
        q, k, v = (each.transpose(0, 1)[None] for each in (own, *seen))
        outputs.append(attend_branch(q, k, v, window, score_mod).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


class _Attend(torch.autograd.Function):
    """One launch for the whole tree. With one for each branch, the GPU would wait for the host most of the time."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tree: Any, window: int, score_mod: ScoreMod
    ) -> Any:
        with torch.cuda.device_of(q):  # where Triton launches
            out, lses = for_tensor("tree_attention", q).attend(q, k, v, tree, window, score_mod)
        ctx.save_for_backward(q, k, v, out, lses, sinks)
        ctx.settings = tree, window, score_mod._replace(sinks=None)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (*saved, sinks), (tree, window, score_mod) = ctx.saved_tensors, ctx.settings
        kernels, score_mod = for_tensor("tree_attention", gradient), score_mod._replace(sinks=sinks)
        return *kernels.gradients(saved, gradient.contiguous(), tree, window, score_mod), None, None, None
