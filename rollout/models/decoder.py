"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over a flat list of tokens."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels import Kernels
from rollout.kernels.layers import LINE_PADDING, Rotation, Scratch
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
            return region.take((-(-limits.tokens // LINE_PADDING) * LINE_PADDING, *shape), weights.dtype)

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
            aligned=all(x[0].nbytes % 16 == 0 for x in (self.hidden, self._attended, self._gated)),
        )

    def embed(self, tables: RowTables, tokens: StepTokens) -> None:
        self._kernels.rows.embed(tables, tokens, self._weights.embedding, self.hidden[: len(tokens.rows)])

    def run_layers(self, tokens: StepTokens, cache: Tensor, attend: Callable[[int, Tensor, Tensor], None]) -> None:
        """Take `hidden` through every layer. `attend(layer, qkv, out)` reads the cache that this has just written."""
        ops, count, weights = self._kernels.layers, len(tokens.rows), self._weights
        hidden, qkv, attended, gated = (x[:count] for x in (self.hidden, self._qkv, self._attended, self._gated))
        flat_attended, scratch = attended.flatten(1), self._scratch_for(count)
        after = [(layer.attention_norm, layer.qkv.weight) for layer in weights.layers[1:]]
        after.append((weights.norm, weights.head))

        x = ops.rms_norm(hidden, weights.layers[0].attention_norm, scratch.normed)
        for index, (layer, (next_norm, next_weight)) in enumerate(zip(weights.layers, after, strict=True)):
            rotation = Rotation(tokens, self._rope, layer.qk_norms, cache[:, index])
            ops.project_qkv(x, layer.qkv, qkv, rotation, scratch, ahead=layer.output.weight)
            attend(index, qkv, attended)
            x = ops.add_and_norm(flat_attended, layer.output, hidden, layer.mlp_norm, scratch, layer.gate_up.weight)
            ops.project_gated(x, layer.gate_up, gated, scratch, ahead=layer.down.weight)
            x = ops.add_and_norm(gated, layer.down, hidden, next_norm, scratch, ahead=next_weight)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Write fp32 logits for some lines of `hidden` to the first lines of `out`, and return those."""
        ops, scratch, out = self._kernels.layers, self._scratch_for(len(hidden)), out[: len(hidden)]
        ops.head(ops.rms_norm(hidden, self._weights.norm, scratch.normed).values, self._weights.head, out, scratch)
        return out

    def _scratch_for(self, count: int) -> Scratch:
        return self._scratch._replace(normed=self._scratch.normed[:count], gate_up=self._scratch.gate_up[:count])

    def warm_up(self, tables: RowTables, tokens: StepTokens, cache: Tensor) -> None:
        """Compile the layers' kernels for any number of tokens. They change at 8, at 16 and at each multiple of 64."""
        tokens.rows.fill_(tables.rows - 1)  # which has always finished
        most = len(tokens.rows)
        for count in sorted({min(count, most) for count in (8, 16, *range(64, 1024 + 128, 64))}):
            self.embed(tables, tokens.first(count))
            self.run_layers(tokens.first(count), cache, lambda *_: None)

    def reset(self) -> None:
        """After the buffers have been mapped."""
        self._scratch.arrivals.zero_()
