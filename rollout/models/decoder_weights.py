"""The weights of our own decoder, layer by layer."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.moe.reference import MoEWeights
from rollout.kernels.operands import Linear, RMSNorm
from rollout.layers.linear import LinearMethod
from rollout.layers.lora_layout import Projection
from rollout.layers.parameter_table import ParameterTable
from rollout.models.decoder_spec import DecoderSpec


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class Layer(NamedTuple):
    attention_norm: RMSNorm
    qkv: Linear
    qk_norms: tuple[RMSNorm, RMSNorm] | None
    output: Linear
    mlp_norm: RMSNorm
    mlp: Mlp | MoEWeights


class DecoderWeights:
    def __init__(
        self, spec: DecoderSpec, table: ParameterTable, embedding_dtype: torch.dtype, method: LinearMethod
    ) -> None:
        self.spec = spec
        self.method = method
        self._table = table
        self.projections: dict[object, Projection] = {}  # by the `id` of their weights
        self.embedding_name = f"{spec.prefix}.embed_tokens.weight"
        self.embedding = table.add(self.embedding_name, (spec.vocab_size, spec.hidden_size), embedding_dtype)
        self.layers = [self._layer(index) for index in range(len(spec.attention))]
        self.norm = self._norm(f"{spec.prefix}.norm", spec.hidden_size)
        for live, saved in spec.checkpoint_names:
            table.rename(live, saved)

    def _norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self._table.add(f"{name}.weight", (size,)), self.spec.norm_eps)

    def _linear(self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        modules = {f"{prefix}.{name}": rows for name, rows in outputs.items()}
        shapes = {f"{name}.weight": (rows, inputs) for name, rows in modules.items()}
        weight, scales = self._table.stack(shapes, self.method)
        biases = self._table.stack({f"{name}.bias": (rows,) for name, rows in modules.items()}).weight if bias else None
        linear = Linear(weight, biases, scales=scales, gemm=self.method.gemm)
        self.projections[id(linear.weight)] = Projection(inputs, modules)
        return linear

    def _layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"{self.spec.prefix}.layers.{index}"
        attention = f"{prefix}.self_attn"
        hidden = spec.hidden_size
        heads, kv_heads, dim = spec.attention[index].shape
        queries, keys = heads * dim, kv_heads * dim
        qk_norms = None
        if spec.qk_norm:
            qk_norms = self._norm(f"{attention}.q_norm", dim), self._norm(f"{attention}.k_norm", dim)
        sparse = spec.moe is not None and spec.moe.layers[index]
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._linear(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden, spec.qkv_bias),
            qk_norms=qk_norms,
            output=self._linear(attention, {"o_proj": hidden}, queries, spec.output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            mlp=self._experts(f"{prefix}.mlp") if sparse else self._mlp(f"{prefix}.mlp"),
        )

    def _mlp(self, prefix: str) -> Mlp:
        hidden = self.spec.hidden_size
        inner = self.spec.intermediate_size
        bias = self.spec.mlp_bias
        gate_up = self._linear(prefix, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        return Mlp(gate_up, self._linear(prefix, {"down_proj": hidden}, inner, bias))

    def _experts(self, prefix: str) -> MoEWeights:
        moe, hidden = self.spec.moe, self.spec.hidden_size
        assert moe is not None

        def fused(name: str, parts: tuple[str, ...], rows: int, inputs: int) -> Tensor:
            whole = self._table.add(f"{prefix}.experts.{name}", (moe.experts, len(parts) * rows, inputs))
            parameter = self._table.parameters[f"{prefix}.experts.{name}"]
            parameter.shard = parameter.shard._replace(halves=len(parts) == 2)
            names = [f"{prefix}.experts.{expert}.{part}.weight" for expert in range(moe.experts) for part in parts]
            self._table.divide(f"{prefix}.experts.{name}", dict(zip(names, whole.view(-1, rows, inputs), strict=True)))
            return whole

        return MoEWeights(
            router=self._table.add(f"{prefix}.gate.weight", (moe.experts, hidden)),
            gate_up=fused("gate_up_proj", ("gate_proj", "up_proj"), moe.intermediate_size, hidden),
            down=fused("down_proj", ("down_proj",), hidden, moe.intermediate_size),
            renormalize=moe.renormalize,
        )
