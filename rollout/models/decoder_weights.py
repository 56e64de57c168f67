"""The weights of our own decoder, layer by layer."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rollout.kernels.gated_delta.reference import GatedDeltaShape, GatedDeltaWeights
from rollout.kernels.moe.reference import MoEWeights
from rollout.kernels.operands import Linear, RMSNorm
from rollout.layers.cache_spec import KVCacheSpec
from rollout.layers.linear import LinearMethod
from rollout.layers.lora_layout import Projection
from rollout.layers.parameter_table import ParameterTable
from rollout.models.decoder_spec import DecoderSpec


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class SelfAttention(NamedTuple):
    spec: KVCacheSpec
    qk_norms: tuple[RMSNorm, RMSNorm] | None


class Layer(NamedTuple):
    attention_norm: RMSNorm | None
    input: Linear  # to queries, keys, values and their gates
    mixer: SelfAttention | GatedDeltaWeights
    output: Linear
    mlp_norm: RMSNorm | None
    post_norms: tuple[RMSNorm | None, RMSNorm | None]  # of the outputs of attention and of the MLP
    mlp: Mlp | None  # beside experts, it is the shared one
    experts: MoEWeights | None = None
    shared_gate: Tensor | None = None  # [1, hidden]

    @property
    def first_mlp_weight(self) -> Tensor:
        if self.experts is not None:
            return self.experts.router
        assert self.mlp is not None
        return self.mlp.gate_up.weight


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
        return RMSNorm(self._table.add(f"{name}.weight", (size,)), self.spec.norm_eps, self.spec.norm_offset)

    def _linear(
        self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool, segments: tuple[int, ...] = (1,)
    ) -> Linear:
        """`segments` are those of the first output."""
        modules = {f"{prefix}.{name}": rows for name, rows in outputs.items()}
        shapes = {f"{name}.weight": (rows, inputs) for name, rows in modules.items()}
        weight, scales = self._table.stack(shapes, self.method)
        self._table.set_segments(next(iter(shapes)), segments)
        biases = self._table.stack({f"{name}.bias": (rows,) for name, rows in modules.items()}).weight if bias else None
        linear = Linear(weight, biases, scales=scales, gemm=self.method.gemm)
        self.projections[id(linear.weight)] = Projection(inputs, modules, segments)
        return linear

    def _stacked(self, prefix: str, name: str, parts: dict[str, int], bias: bool) -> Linear:
        """From the hidden state. The family's checkpoints have the parts, or else the whole under this name."""
        if name not in self.spec.fused:
            return self._linear(prefix, parts, self.spec.hidden_size, bias)
        assert not bias
        return self._linear(prefix, {name: sum(parts.values())}, self.spec.hidden_size, bias, tuple(parts.values()))

    def _layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"{self.spec.prefix}.layers.{index}"
        kind, moe = spec.attention[index], spec.moe
        norms = [None if name is None else self._norm(f"{prefix}.{name}", spec.hidden_size) for name in spec.norms]
        mixer: SelfAttention | GatedDeltaWeights
        if isinstance(kind, KVCacheSpec):
            into, mixer, output = self._attention(f"{prefix}.self_attn", kind)
        else:
            into, mixer, output = self._gated_delta(f"{prefix}.linear_attn", kind)
        layer = Layer(norms[0], into, mixer, output, norms[1], (norms[2], norms[3]), mlp=None)
        if moe is None or not moe.layers[index]:
            return layer._replace(mlp=self._mlp(f"{prefix}.mlp", spec.intermediate_size))
        layer = layer._replace(experts=self._experts(f"{prefix}.mlp"))
        if not moe.shared_size:
            return layer
        gate = self._table.add(f"{prefix}.mlp.shared_expert_gate.weight", (1, spec.hidden_size))
        return layer._replace(mlp=self._mlp(f"{prefix}.mlp.shared_expert", moe.shared_size), shared_gate=gate)

    def _attention(self, prefix: str, kind: KVCacheSpec) -> tuple[Linear, SelfAttention, Linear]:
        spec, hidden = self.spec, self.spec.hidden_size
        queries, keys = kind.heads * kind.dim, kind.kv_heads * kind.dim
        qk_norms = None
        if spec.qk_norm is not None:
            q_size, k_size = (queries, keys) if spec.qk_norm == "whole" else (kind.dim, kind.dim)
            qk_norms = self._norm(f"{prefix}.q_norm", q_size), self._norm(f"{prefix}.k_norm", k_size)
        outputs = {"q_proj": queries * (1 + spec.output_gate), "k_proj": keys, "v_proj": keys}
        qkv = self._stacked(prefix, "qkv_proj", outputs, spec.qkv_bias)
        return qkv, SelfAttention(kind, qk_norms), self._linear(prefix, {"o_proj": hidden}, queries, spec.output_bias)

    def _gated_delta(self, prefix: str, shape: GatedDeltaShape) -> tuple[Linear, GatedDeltaWeights, Linear]:
        add, hidden = self._table.add, self.spec.hidden_size
        channels, values, heads = sum(shape.channels), shape.channels[2], shape.value_heads
        if shape.interleaved:
            into = self._linear(prefix, {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}, hidden, False)
        else:
            outputs = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
            into = self._linear(prefix, outputs, hidden, False, segments=shape.channels)
        weights = GatedDeltaWeights(
            shape,
            conv=add(f"{prefix}.conv1d.weight", (channels, 1, shape.conv_width)),
            a_log=add(f"{prefix}.A_log", (heads,)),
            dt_bias=add(f"{prefix}.dt_bias", (heads,)),
            norm=self._norm(f"{prefix}.norm", shape.value_dim)._replace(offset=0),
        )
        self._table.set_segments(f"{prefix}.conv1d.weight", shape.channels)
        return into, weights, self._linear(prefix, {"out_proj": hidden}, values, False)

    def _mlp(self, prefix: str, inner: int) -> Mlp:
        hidden, bias = self.spec.hidden_size, self.spec.mlp_bias
        gate_up = self._stacked(prefix, "gate_up_proj", {"gate_proj": inner, "up_proj": inner}, bias)
        return Mlp(gate_up, self._linear(prefix, {"down_proj": hidden}, inner, bias))

    def _experts(self, prefix: str) -> MoEWeights:
        moe, hidden = self.spec.moe, self.spec.hidden_size
        assert moe is not None

        def fused(name: str, parts: tuple[str, ...], rows: int, inputs: int) -> Tensor:
            whole = self._table.add(f"{prefix}.experts.{name}", (moe.experts, len(parts) * rows, inputs))
            self._table.set_segments(f"{prefix}.experts.{name}", (1,) * len(parts))
            names = [f"{prefix}.experts.{expert}.{part}.weight" for expert in range(moe.experts) for part in parts]
            self._table.divide(f"{prefix}.experts.{name}", dict(zip(names, whole.view(-1, rows, inputs), strict=True)))
            return whole

        return MoEWeights(
            router=self._table.add(f"{prefix}.gate.weight", (moe.experts, hidden)),
            gate_up=fused("gate_up_proj", ("gate_proj", "up_proj"), moe.intermediate_size, hidden),
            down=fused("down_proj", ("down_proj",), hidden, moe.intermediate_size),
            renormalize=moe.renormalize,
        )
