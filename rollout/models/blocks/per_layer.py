"""Per-layer embeddings: each layer ends with a small projection, gated by an input that depends on the token alone."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.kernels.operands import Normed
from rollout.kernels.tables import RowTables
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.step import Block, Next, Step
from rollout.models.families.family import PerLayerInputs


class PerLayerEmbedding:
    """A layer's input is the sum of a second embedding and of a normed projection of the first, over root two."""

    def __init__(self, builder: Builder, spec: PerLayerInputs) -> None:
        model, layers = builder.spec, len(builder.spec.attention)
        self._table = builder.table.add(
            f"{model.prefix}.embed_tokens_per_layer.weight", (spec.vocab_size, layers * spec.size)
        )
        self._scale = torch.tensor(spec.size**0.5, dtype=builder.table.dtype, device="cpu").item()
        self._projection = builder.linear(
            model.prefix, {"per_layer_model_projection": layers * spec.size}, model.hidden_size
        )
        # The projection is to be divided by the root of hidden_size, which before a norm changes only its eps.
        norm = builder.norm(f"{model.prefix}.per_layer_projection_norm", spec.size)
        self._norm = norm._replace(eps=norm.eps * model.hidden_size)
        self._projected = builder.buffer("per-layer projection", layers, spec.size)
        self.inputs = builder.buffer("per-layer inputs", layers, spec.size)

    def embed(self, step: Step, tables: RowTables, aliases: Tensor | None) -> None:
        """From the residual stream before the first layer."""
        inputs = step.buffers[self.inputs]
        step.kernels.embedding.embed(tables, step.tokens, self._table, inputs.flatten(1), aliases)
        inputs *= self._scale
        projected = step.project(Normed(step.hidden), self._projection, step.buffers[self._projected], self._table[:0])
        step.kernels.layers.add_branch(
            projected.flatten(0, 1), self._norm, 1.0, inputs.flatten(0, 1), None, inputs.flatten(0, 1)
        )


class PerLayerGate(Block):
    def __init__(self, builder: Builder, layer: str, index: int, embedding: PerLayerEmbedding) -> None:
        hidden, size = builder.spec.hidden_size, embedding.inputs.shape[1]
        self._index, self._inputs = index, embedding.inputs
        self._gate = builder.linear(layer, {"per_layer_input_gate": size}, hidden)
        self._output = builder.linear(layer, {"per_layer_projection": hidden}, size)
        self._gated = builder.buffer("per-layer gate", size, gemm_input=True)
        self.first_weight = self._gate.weight
        self.post_norm = builder.norm(f"{layer}.post_per_layer_input_norm", hidden)

    def forward(self, x: Normed, step: Step, after: Next) -> Normed:
        gated = step.project(x, self._gate, step.buffers[self._gated], self._output.weight)
        step.kernels.layers.activate_rows(
            gated, step.scratch.activation, step.buffers[self._inputs][:, self._index], 0.5**0.5
        )
        return step.add(gated, self._output, self, after)
