"""The blocks of our own decoder, layer by layer, with their weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from rollout.layers.parameter_table import ParameterTable
from rollout.layers.quantization import Quantization
from rollout.models.blocks.attention import SelfAttention
from rollout.models.blocks.builder import Builder
from rollout.models.blocks.latent_attention import LatentAttention
from rollout.models.blocks.mlp import Mlp
from rollout.models.blocks.moe import MoE, MoEBesideMlp
from rollout.models.blocks.per_layer import PerLayerEmbedding, PerLayerGate
from rollout.models.blocks.recurrent import GatedDelta, Mamba2, ShortConv
from rollout.models.blocks.step import Block
from rollout.models.decoder_spec import DecoderSpec
from rollout.models.mixers import AttentionSpec, GatedDeltaSpec, LatentSpec, Mamba2Spec, ShortConvSpec

_MIXERS: dict[type, Callable[[Builder, str, int, Any], Block]] = {
    AttentionSpec: SelfAttention,
    LatentSpec: LatentAttention,
    GatedDeltaSpec: GatedDelta,
    Mamba2Spec: Mamba2,
    ShortConvSpec: ShortConv,
}


class DecoderWeights:
    def __init__(
        self, spec: DecoderSpec, table: ParameterTable, embedding_dtype: torch.dtype, quantization: Quantization
    ) -> None:
        self.spec = spec
        builder = Builder(spec, table, quantization)
        self.projections, self.buffers = builder.projections, builder.buffers
        self.embedding_name = f"{spec.prefix}.{spec.names.embedding}.weight"
        self.embedding = table.add(self.embedding_name, (spec.vocab_size, spec.hidden_size), embedding_dtype)
        self.per_layer = None if spec.per_layer_inputs is None else PerLayerEmbedding(builder, spec.per_layer_inputs)
        self.layers = [list(layer_blocks(builder, index, self.per_layer)) for index in range(len(spec.attention))]
        for index, blocks in enumerate(self.layers) if spec.layer_gains else ():
            blocks[-1].gain = table.add(f"{spec.prefix}.layers.{index}.layer_scalar", (1,))
        self.norm = builder.norm(f"{spec.prefix}.{spec.names.final_norm}", spec.hidden_size)
        for live, saved in spec.checkpoint_names:
            table.rename(live, saved)


def layer_blocks(builder: Builder, index: int, per_layer: PerLayerEmbedding | None) -> Iterator[Block]:
    spec, layer = builder.spec, f"{builder.spec.prefix}.layers.{index}"
    mixer, moe, norms = spec.attention[index], spec.moe, spec.norms

    def between(before: str | None, block: Block, after: str | None) -> Block:
        block.norm, block.post_norm = (
            None if name is None else builder.norm(f"{layer}.{name}", spec.hidden_size) for name in (before, after)
        )
        return block

    if mixer is not None:
        yield between(norms.before_attention, _MIXERS[type(mixer)](builder, layer, index, mixer), norms.after_attention)
    if moe is not None and moe.layers[index]:
        kind = MoEBesideMlp if moe.beside_mlp else MoE
        yield between(norms.before_mlp, kind(builder, layer, index, moe), norms.after_mlp)
    elif spec.intermediate_size[index]:
        mlp = Mlp(builder, f"{layer}.{spec.names.mlp}", spec.intermediate_size[index])
        yield between(norms.before_mlp, mlp, norms.after_mlp)
    if per_layer is not None:
        yield PerLayerGate(builder, layer, index, per_layer)
