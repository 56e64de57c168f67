"""The weights of our own decoder, layer by layer."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.experts import Experts
from rollout.kernels.layers import Linear, Norm
from rollout.models.families import DecoderSpec
from rollout.models.table import Table


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    output: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts


class Projection(NamedTuple):
    """A matrix that can take an adapter."""

    inputs: int
    modules: dict[str, int]  # that it is stacked from, with their rows


class Stack:
    def __init__(self, spec: DecoderSpec, table: Table, family: str, embedding_dtype: torch.dtype) -> None:
        self.spec, self._table = spec, table
        self.projections: dict[object, Projection] = {}  # by the `id` of their weights
        self.embedding_name = f"{spec.prefix}.embed_tokens.weight"
        self.embedding = table.stack({self.embedding_name: (spec.vocab_size, spec.hidden_size)}, embedding_dtype)
        self.layers = [self._layer(index) for index in range(len(spec.attention.layers))]
        self.norm = self._norm(f"{spec.prefix}.norm", spec.hidden_size)
        if family == "mixtral":  # as its checkpoints have them
            table.rename(".mlp.", ".block_sparse_moe.")
            for ours, theirs in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
                table.rename(f".{ours}.weight", f".{theirs}.weight")

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._table.stack({f"{name}.weight": (size,)}), self.spec.norm_eps)

    def _linear(self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        modules = {f"{prefix}.{name}": rows for name, rows in outputs.items()}

        def stacked(kind: str, *rest: int) -> Tensor:
            return self._table.stack({f"{name}.{kind}": (rows, *rest) for name, rows in modules.items()})

        linear = Linear(stacked("weight", inputs), stacked("bias") if bias else None)
        self.projections[id(linear.weight)] = Projection(inputs, modules)
        return linear

    def _layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"{self.spec.prefix}.layers.{index}"
        attention, hidden, dim = f"{prefix}.self_attn", spec.hidden_size, spec.attention.dim
        queries, keys = spec.attention.heads * dim, spec.attention.kv_heads * dim
        qk_norms = None
        if spec.qk_norm:
            qk_norms = self._norm(f"{attention}.q_norm", dim), self._norm(f"{attention}.k_norm", dim)
        sparse = spec.mixture is not None and spec.mixture.layers[index]
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._linear(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, spec.qkv_bias),
            qk_norms=qk_norms,
            output=self._linear(attention, {"o_proj": hidden}, queries, spec.output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            mlp=self._experts(f"{prefix}.mlp") if sparse else self._mlp(f"{prefix}.mlp"),
        )

    def _mlp(self, prefix: str) -> Mlp:
        hidden, inner, bias = self.spec.hidden_size, self.spec.intermediate_size, self.spec.mlp_bias
        gate_up = self._linear(prefix, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        return Mlp(gate_up, self._linear(prefix, {"down_proj": hidden}, inner, bias))

    def _experts(self, prefix: str) -> Experts:
        mixture, hidden = self.spec.mixture, self.spec.hidden_size
        assert mixture is not None

        def fused(name: str, parts: tuple[str, ...], rows: int, inputs: int) -> Tensor:
            whole = self._table.stack({f"{prefix}.experts.{name}": (mixture.experts, len(parts) * rows, inputs)})
            names = [f"{prefix}.experts.{expert}.{part}.weight" for expert in range(mixture.experts) for part in parts]
            self._table.divide(f"{prefix}.experts.{name}", dict(zip(names, whole.view(-1, rows, inputs), strict=True)))
            return whole

        return Experts(
            router=self._table.stack({f"{prefix}.gate.weight": (mixture.experts, hidden)}),
            gate_up=fused("gate_up_proj", ("gate_proj", "up_proj"), mixture.inner, hidden),
            down=fused("down_proj", ("down_proj",), hidden, mixture.inner),
            renormalize=mixture.renormalize,
        )
