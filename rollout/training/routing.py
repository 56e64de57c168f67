"""The routers of a mixture of experts: the sampler's choices replayed, and the load-balancing loss."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.errors import UnsupportedError
from rollout.training.packing import Packing
from rollout.training.patches import Patches
from rollout.training.policy import Policy

_ROUNDING = 0.05


class Routers:
    """A router in transformers gives its scores [T, experts], and the weights and ids [T, K] that follow."""

    def __init__(self, patches: Patches, policy: Policy, packing: Packing) -> None:
        assert policy.spec.moe is not None
        self._moe, self._packing = policy.spec.moe, packing
        self._routes = None if packing.routes is None else torch.from_numpy(packing.routes).to(policy.device)
        self._scores: dict[int, Tensor] | None = {}  # by layer, until the loss has been taken
        self._checked = False
        for layer, router in policy.routers.items():
            patches.after(router, torch.compiler.disable(partial(self._route, layer)))

    def finish(self, want_loss: bool) -> Tensor | None:
        """Switch Transformer's loss, as transformers and TRL have it. A token counts once for each of its samples."""
        scores, self._scores = self._scores, None
        if not want_loss or not scores:
            return None
        probabilities = torch.stack(list(scores.values())).softmax(2)  # [layers, T, experts]
        counts = torch.from_numpy(self._packing.multiplicity).to(probabilities.device)[:, None].float()
        shares = counts / (len(scores) * counts.sum())
        chosen = torch.zeros_like(probabilities).scatter(2, probabilities.topk(self._moe.top_k).indices, 1)
        return self._moe.experts * ((chosen * shares).sum((0, 1)) * (probabilities * shares).sum((0, 1))).sum()

    def _route(self, layer: int, router: Any, inputs: Any, output: Any) -> tuple[Tensor, ...]:
        real = [each.is_floating_point() for each in output] if isinstance(output, tuple) and len(output) == 3 else []
        if real not in ([True, True, False], [False, True, True]):
            raise UnsupportedError("in this release of transformers, the model's routers do not return their choices")
        order = 1 if real[0] else -1  # Granite's has the ids first in some releases
        scores, weights, ids = output[::order]
        if self._scores is not None:
            self._scores[layer] = scores
        if self._routes is not None:
            self._check(router, scores, weights, ids)
            ids = torch.where(self._routes[:, layer] < 0, ids, self._routes[:, layer])
            weights = self._weights(router, scores, ids).to(weights.dtype)
        return (scores, weights, ids)[::order]

    def _weights(self, router: Any, scores: Tensor, ids: Tensor) -> Tensor:
        """They are the model's own for these experts, so the router gets its gradient."""
        moe, scores = self._moe, scores.float()
        if not moe.beside_mlp:  # whose router gives probabilities
            scores = scores.sigmoid() if moe.sigmoid else scores.softmax(1)
        weights = scores.gather(1, ids)
        if moe.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        scales: Tensor | float = router.per_expert_scale[ids] if moe.beside_mlp else moe.scale
        return weights * scales

    @torch.no_grad()
    def _check(self, router: Any, scores: Tensor, weights: Tensor, ids: Tensor) -> None:
        if not self._checked and (self._weights(router, scores, ids) - weights).norm() > _ROUNDING * weights.norm():
            raise UnsupportedError("in this release of transformers, the model's routers weigh experts in another way")
        self._checked = True
