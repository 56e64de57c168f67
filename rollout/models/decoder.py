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
        self._qkv = buffer(spec.heads + 2 * spec.kv_heads, spec.dim)
        self._attended = buffer(spec.heads, spec.dim)
        self._gated = buffer(spec.intermediate_size)
        squares, partial, arrivals = kernels.layers.scratch_size(spec.hidden_size)
        self._scratch = Scratch(
            normed=buffer(spec.hidden_size),
            gate_up=buffer(2 * spec.intermediate_size),
            squares=region.take((squares,), torch.float32),
            partial=region.take((partial,), torch.float32),
            arrivals=region.take((arrivals,), torch.int32),
        )

    def embed(self, tables: RowTables, tokens: StepTokens) -> None:
        self._kernels.rows.embed(tables, tokens, self._weights.embedding, self.hidden[: len(tokens.rows)])

    def run_layers(self, tokens: StepTokens, cache: Tensor, attend: Callable[[int, Tensor, Tensor], None]) -> None:
        """Take `hidden` through every layer. `attend(layer, qkv, out)` reads the cache that this has just written."""
        ops, count, weights = self._kernels.layers, len(tokens.rows), self._weights
        hidden, qkv, attended, gated = (x[:count] for x in (self.hidden, self._qkv, self._attended, self._gated))
        flat_qkv, flat_attended = qkv.flatten(1), attended.flatten(1)
        scratch = self._scratch._replace(normed=self._scratch.normed[:count], gate_up=self._scratch.gate_up[:count])
        after = [(layer.attention_norm, layer.qkv.weight) for layer in weights.layers[1:]]
        after.append((weights.norm, weights.head))

        x = ops.rms_norm(hidden, weights.layers[0].attention_norm, scratch.normed)
        for index, (layer, (next_norm, next_weight)) in enumerate(zip(weights.layers, after, strict=True)):
            ops.project(x, layer.qkv, flat_qkv, scratch, ahead=layer.output.weight)
            ops.rotate_and_store(qkv, tokens, self._rope, layer.qk_norms, cache[:, index])
            attend(index, qkv, attended)
            x = ops.add_and_norm(flat_attended, layer.output, hidden, layer.mlp_norm, scratch, layer.gate_up.weight)
            ops.project_gated(x, layer.gate_up, gated, scratch, ahead=layer.down.weight)
            x = ops.add_and_norm(gated, layer.down, hidden, next_norm, scratch, ahead=next_weight)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Write fp32 logits for some lines of `hidden` to the first lines of `out`, and return those."""
        ops, head, out = self._kernels.layers, self._weights.head, out[: len(hidden)]
        ops.head(ops.rms_norm(hidden, self._weights.norm, self._scratch.normed[: len(hidden)]).values, head, out)
        return out

    def reset(self) -> None:
        """After the buffers have been mapped."""
        self._scratch.arrivals.zero_()
