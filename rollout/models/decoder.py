"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over a flat list of tokens."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels import Kernels
from rollout.kernels.layers import Scratch
from rollout.kernels.tables import RowTables, StepTokens
from rollout.memory import Region
from rollout.models.spec import ModelSpec
from rollout.models.weights import Weights
from rollout.step import Limits


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, limits: Limits, region: Region) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        # In torch's own memory: no release may take it, because no update would bring it back.
        self._rope = spec.rope_table(limits.context).to(weights.device)

        def buffer(*shape: int) -> Tensor:
            return region.take((limits.tokens, *shape), weights.dtype)

        self.hidden = buffer(spec.hidden_size)  # the residual stream
        self._normed = buffer(spec.hidden_size)
        self._qkv = buffer(spec.heads + 2 * spec.kv_heads, spec.dim)
        self._attended = buffer(spec.heads, spec.dim)
        self._gate_up = buffer(2 * spec.intermediate_size)
        self._gated = buffer(spec.intermediate_size)

    def embed(self, tables: RowTables, tokens: StepTokens) -> None:
        self._kernels.rows.embed(tables, tokens, self._weights.embedding, self.hidden[: len(tokens.rows)])

    def run_layers(self, tokens: StepTokens, cache: Tensor, attend: Callable[[int, Tensor, Tensor], None]) -> None:
        """Take `hidden` through every layer. `attend(layer, qkv, out)` reads the cache that this has just written."""
        ops, count = self._kernels.layers, len(tokens.rows)
        hidden, qkv, attended, gated = (x[:count] for x in (self.hidden, self._qkv, self._attended, self._gated))
        flat_qkv, flat_attended = qkv.flatten(1), attended.flatten(1)
        scratch = Scratch(self._normed[:count], self._gate_up[:count])
        for index, layer in enumerate(self._weights.layers):
            ops.norm_linear(hidden, layer.attention_norm, layer.qkv, flat_qkv, scratch)
            ops.rotate_and_store(qkv, tokens, self._rope, layer.qk_norms, cache[:, index])
            attend(index, qkv, attended)
            ops.linear_add(flat_attended, layer.output, hidden)
            ops.norm_gated(hidden, layer.mlp_norm, layer.gate_up, gated, scratch)
            ops.linear_add(gated, layer.down, hidden)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Write fp32 logits for some lines of `hidden` to the first lines of `out`, and return those."""
        assert out.dtype == torch.float32
        normed, out = self._normed[: len(hidden)], out[: len(hidden)]
        self._kernels.layers.rms_norm(hidden, self._weights.norm, normed)
        self._kernels.layers.head(normed, self._weights.head, out)
        return out
