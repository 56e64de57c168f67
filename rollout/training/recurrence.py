"""Recurrent layers over a prefix tree."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollout.kernels.gated_delta.reference import GatedDeltaShape
from rollout.models.mixers import GatedDeltaSpec, Recurrent
from rollout.training.packing import Indices, Packing
from rollout.training.patches import Patches
from rollout.training.policy import Policy


class Rows(NamedTuple):
    """Some packed tokens as rows that are padded on the right."""

    indices: Tensor  # [rows, longest]; T for padding
    kept: Tensor  # the cells, counted flat, whose results are wanted

    @classmethod
    def of(cls, rows: list[Indices], skipped: list[int], padding: int, device: torch.device) -> Rows:
        """The results of each row's first `skipped` tokens are not wanted."""
        indices = np.full((len(rows), max(map(len, rows))), padding)
        for line, row in zip(indices, rows, strict=True):
            line[: len(row)] = row
        kept = (indices != padding) & (np.arange(indices.shape[1]) >= np.array(skipped)[:, None])
        return cls(torch.from_numpy(indices).to(device), torch.from_numpy(np.flatnonzero(kept)).to(device))

    def take(self, packed: Tensor) -> Tensor:
        """From [T, ...], with zeros as padding."""
        return torch.cat([packed, torch.zeros_like(packed[:1])])[self.indices]

    def results(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1)[self.kept]


def patch_recurrence(patches: Patches, policy: Policy, packing: Packing) -> None:
    forwards: dict[Recurrent, Callable[..., Tensor]] = {}
    for module, mixer in policy.mixers:
        if isinstance(mixer, Recurrent):
            if mixer not in forwards:
                kind = partial(_GatedDelta, mixer.shape) if isinstance(mixer, GatedDeltaSpec) else _Unpacked
                forwards[mixer] = torch.compiler.disable(kind(packing, policy.device).forward)
            patches.set(module, "forward", partial(forwards[mixer], module, module.forward))


class _Unpacked:
    """The layer's own forward pass, with a row for each branch. So this layer computes a prompt for each sibling."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        paths, shared = zip(*packing.branches, strict=True)
        self._rows = Rows.of(list(paths), list(shared), len(packing.ids), device)

    def forward(
        self, module: nn.Module, own: Callable[..., Tensor], hidden_states: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return self._rows.results(own(self._rows.take(hidden_states[0])))[None]


class _GatedDelta:
    """Each piece starts from the state that its parent has ended in. Those of one depth go in one call."""

    def __init__(self, shape: GatedDeltaShape, packing: Packing, device: torch.device) -> None:
        self._shape, count, history = shape, len(packing.ids), shape.conv_width - 1
        # For the convolution, the branches in one row, each after the last tokens that it shares.
        padded = [np.concatenate([np.full(history, count), path])[shared:] for path, shared in packing.branches]
        own = np.concatenate([np.arange(len(row)) >= history for row in padded])
        self._convolved = Rows(
            *(torch.from_numpy(each).to(device) for each in (np.concatenate(padded)[None], np.flatnonzero(own)))
        )

        self._levels: list[tuple[Rows, Tensor]] = []  # with each row's parent among those of the level before
        order, above = [], [-1]
        while level := [index for index, piece in enumerate(packing.pieces) if piece.parent in above]:
            pieces = [packing.pieces[index] for index in level]
            tokens = [np.arange(piece.start, piece.end) for piece in pieces]
            parents = torch.tensor([above.index(piece.parent) for piece in pieces], device=device)
            self._levels.append((Rows.of(tokens, [0] * len(tokens), count, device), parents))
            order += tokens
            above = level
        self._order = torch.from_numpy(np.argsort(np.concatenate(order))).to(device)

    def forward(self, module: Any, own: object, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        shape, group = self._shape, self._shape.value_heads // self._shape.key_heads
        inputs, z, b, a = self._project(module, hidden_states)
        row = self._convolved.take(inputs[0]).mT
        convolved = functional.silu(self._convolved.results(module.conv1d(row)[..., : row.shape[2]].mT))
        q, k, v = convolved.split(list(shape.channels), 1)
        q, k = (each.unflatten(1, (shape.key_heads, -1)).repeat_interleave(group, 1) for each in (q, k))
        g = -module.A_log.float().exp() * functional.softplus(a[0].float() + module.dt_bias)
        operands = q, k, v.unflatten(1, (shape.value_heads, -1)), g, b[0].sigmoid()

        # transformers' own, which is flash-linear-attention's where that is installed. Zeros leave a state as it is.
        rule = (
            vars(module).get("chunk_gated_delta_rule")
            or vars(inspect.getmodule(type(module).forward))["torch_chunk_gated_delta_rule"]
        )
        outputs = []
        states: Tensor | None = None
        for rows, parents in self._levels:
            q, k, v, g, beta = map(rows.take, operands)
            initial = None if states is None else states[parents]
            mixed, states = rule(
                q, k, v, g=g, beta=beta, initial_state=initial, output_final_state=True, use_qk_l2norm_in_kernel=True
            )
            outputs.append(rows.results(mixed))
        mixed = torch.cat(outputs)[self._order]
        normed = module.norm(mixed.reshape(-1, shape.value_dim), z.reshape(-1, shape.value_dim))
        result: Tensor = module.out_proj(normed.reshape(1, len(mixed), -1))
        return result

    def _project(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's inputs, z, b and a."""
        if not self._shape.interleaved:
            return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
        *inputs, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        return torch.cat([each.flatten(2) for each in inputs], 2), z, b, a
